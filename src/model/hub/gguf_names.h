#pragma once

// The GGUF models among a repository's files, and the tags such as "Q4_K_M" that choose them.

#include <string>
#include <string_view>
#include <vector>

#include "model/hub/repository.h"

namespace pd::hub {

struct GgufModel {
  std::string stem;                // its path, less any part numbers and ".gguf"
  std::vector<std::string> files;  // one, or all its parts in order; each is safe as a path
};

// Leaves out image encoders. A model that is there both whole and split counts once, whole.
std::vector<GgufModel> gguf_models(const FileNames& listing);

// Those whose name is `tag`, or else has it as a word. Capitals do not matter.
std::vector<GgufModel> match_tag(const std::vector<GgufModel>& models, std::string_view tag);

// The shortest tag that chooses `model` from `all`.
std::string shortest_tag(const GgufModel& model, const std::vector<GgufModel>& all);

// For a message: that of each of `some`.
std::string list_tags(const std::vector<GgufModel>& some, const std::vector<GgufModel>& all);

}  // namespace pd::hub
