#pragma once

#include <array>
#include <string_view>

namespace pd::bpe {

// What a GGUF file's `pre` name stands for. The steps run in the order of the fields.
struct Splitting {
  std::array<std::string_view, 6> names;
  bool nfc = false;
  std::array<std::string_view, 6> patterns;
  bool single_digits = false;
  bool gpt2_split = false;
  bool ignore_merges = false;
  bool add_bos = false;
};

// For a name that is not supported, the first gives null and the second throws Error.
const Splitting* find_splitting(std::string_view pre);
const Splitting& splitting_of(std::string_view pre);

}  // namespace pd::bpe
