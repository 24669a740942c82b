// What reading and writing our description of tensors agree on.
#pragma once

#include <string>
#include <string_view>

#include "files/tensor_file/tensor_file.h"

namespace bitlathe {

inline constexpr const char* kVersionKey = "bitlathe.version";
inline constexpr std::string_view kTensorFormatVersion = "1";
inline constexpr const char* kDescriptionKey = "bitlathe.tensors";
/// The member of a .npz whose bytes are the metadata, as a JSON object.
inline constexpr std::string_view kNpzMetadataName = "__metadata__";

/// The array that holds a tensor's own bytes in a container.
TensorMeta stored_meta(Container container, const TensorMeta& meta);

}  // namespace bitlathe
