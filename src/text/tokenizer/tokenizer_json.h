#pragma once

#include <filesystem>

#include "text/tokenizer/description.h"

namespace pd {

// Reads the folder's tokenizer.json. From tokenizer_config.json and special_tokens_map.json, if
// they are there, it takes only the EOS token and any further added tokens. Throws Error naming the
// file.
TokenizerDescription read_tokenizer_json(const std::filesystem::path& folder);

}  // namespace pd
