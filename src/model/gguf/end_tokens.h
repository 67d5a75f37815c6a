#pragma once

#include <vector>

#include "model/gguf/metadata.h"

namespace pd::gguf {

// The tokens that end an answer, by rising id.
std::vector<Token> read_eos(const Metadata& metadata);

}  // namespace pd::gguf
