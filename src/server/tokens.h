#pragma once

#include <string>

#include "server/fields.h"
#include "server/served_model.h"

namespace pd::server {

inline constexpr std::size_t kMaxCountedTokens = 2'000'000;

// The text of an array of token ids, special ones too.
std::string spell(const Field& ids, const ServedModel& model);

// The replies of /tokenize and /detokenize.
OrderedJson tokenize(const Field& body, const ServedModel& model);
OrderedJson detokenize(const Field& body, const ServedModel& model);

}  // namespace pd::server
