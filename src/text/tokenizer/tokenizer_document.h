#pragma once

#include <filesystem>

#include "base/json.h"
#include "text/tokenizer/description.h"

namespace pd::bpe {

// Parses a tokenizer.json. A BPE model's vocabulary and merges, which are nearly all of the file,
// go straight into `description`, which saves a JSON node for each; they are left empty in the JSON
// that is returned. Throws Error naming the file.
Json read_tokenizer_document(const std::filesystem::path& path, TokenizerDescription& description);

}  // namespace pd::bpe
