#pragma once

#include <stdexcept>
#include <string>

namespace bitlathe {

/// Why an operation failed. Later releases may add codes.
enum class ErrorCode {
  InvalidArgument,  ///< The call or command line is wrong, whatever the data.
  Io,               ///< The system could not read or write.
  BadFile,          ///< A file is damaged, incomplete or not what it should be.
  Unsupported,      ///< Valid input that bitlathe, or this build of it, does not handle.
  LimitExceeded,    ///< Input past a documented limit of size or nesting.
  NonFinite,        ///< NaN or infinity where a number is needed.
  OutOfRange,       ///< A value that the target type cannot hold.
  Cancelled,
  ShapeMismatch,
  TypeMismatch,
  CastError,
  AssertionFailed,

  // TensorMeta's validation and indexing.
  EmptyQuantizationChannels,
  QuantizationVectorLengthMismatch,
  InvalidQuantizationScale,
  InvalidQuantizationZeroPoint,
  MissingQuantizationParams,
  UnexpectedQuantizationParams,
  InvalidQuantizationAxis,
  QuantizationChannelCountMismatch,
  RankStrideMismatch,
  StrideOverflow,
  StorageOffsetOverflow,
  ElementCountOverflow,
  IndexRankMismatch,
  IndexOutOfBounds,
};

/// The one exception that bitlathe throws. Its message says what, where, and what would work.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace bitlathe
