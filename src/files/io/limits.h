// The most that a file may claim. docs/limits.md states each of these; keep the two in step.
#pragma once

#include <cstddef>

namespace bitlathe::limits {

inline constexpr std::size_t kMiB = std::size_t{1} << 20;

/// In one model, over all of its files.
inline constexpr std::size_t kTensors = 500'000;
/// The parts of a split GGUF, or the shards of a checkpoint.
inline constexpr std::size_t kModelFiles = 1'000;
/// A tensor's name, a metadata key or an imatrix entry's name.
inline constexpr std::size_t kNameBytes = 1'024;

inline constexpr std::size_t kGgufHeaderBytes = 128 * kMiB;
inline constexpr std::size_t kGgufKeys = 65'536;
inline constexpr std::size_t kGgufStringBytes = 64 * kMiB;
inline constexpr std::size_t kGgufAlignment = kMiB;
/// These two are what llama.cpp loads.
inline constexpr std::size_t kGgufRank = 4;
inline constexpr std::size_t kGgufTensorNameBytes = 63;

/// The format's own limit.
inline constexpr std::size_t kSafetensorsHeaderBytes = 100'000'000;
inline constexpr std::size_t kSafetensorsRank = 32;

/// NumPy's own limit on dimensions, and a hundred times the header that it reads by default.
inline constexpr std::size_t kNpyRank = 64;
inline constexpr std::size_t kNpyHeaderBytes = 1'000'000;
inline constexpr std::size_t kZipDirectoryBytes = 128 * kMiB;

/// Messages and strings.
inline constexpr std::size_t kOnnxFields = 8'000'000;
inline constexpr std::size_t kOnnxNodes = 1'000'000;
inline constexpr std::size_t kOnnxInlinedBytes = 512 * kMiB;
/// Of functions and subgraphs within one another.
inline constexpr std::size_t kOnnxDepth = 64;
inline constexpr std::size_t kOnnxRank = 64;
/// Tensors may share external bytes, as tied weights do, up to this multiple of the file's size.
inline constexpr std::size_t kOnnxDataReuse = 16;

/// Any JSON or text file of a checkpoint.
inline constexpr std::size_t kJsonBytes = 128 * kMiB;
inline constexpr std::size_t kJsonDepth = 64;
/// Numbers, strings, arrays, objects and keys in one document.
inline constexpr std::size_t kJsonValues = 8'000'000;

inline constexpr std::size_t kLayers = 512;
/// Also the limit for the number of heads, and for their size.
inline constexpr std::size_t kWidth = 1'048'576;
/// In one layer, as in llama.cpp.
inline constexpr std::size_t kExperts = 1024;
inline constexpr std::size_t kChatTemplates = 100;
inline constexpr std::size_t kVocabulary = 4'000'000;
/// The keys of an adapter's rank_pattern or alpha_pattern, and the regular expressions among them.
inline constexpr std::size_t kAdapterPatterns = 65'536;
inline constexpr std::size_t kAdapterExpressions = 256;
/// In a token of tekken.json, as byte-level BPE spells it.
inline constexpr std::size_t kTokenBytes = 512;

/// In one chunk of calibration text.
inline constexpr std::size_t kLeastChunkTokens = 8;
inline constexpr std::size_t kChunkTokens = 1'048'576;

}  // namespace bitlathe::limits
