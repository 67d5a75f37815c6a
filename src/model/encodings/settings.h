#pragma once

#include <string>

#include "base/json.h"

namespace pd::encodings {

// What a folder's tensors do not show about their encoding. They show bits and groups themselves.
struct Settings {
  bool gptq_zeros_less_one = true;  // as in all but the format gptq_v2
};

// From `quantization_config`, or MLX's `quantization`, in the whole of a config.json or in its
// `text_config`. Throws Error, naming `file` and the feature, for what no decoder reads.
Settings read_settings(const Json& config, const std::string& file);

}  // namespace pd::encodings
