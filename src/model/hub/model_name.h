#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "model/hub/hub.h"

// The ways in which people write a model's name.
namespace pd {

// "owner/name" or "owner/name:TAG" for hf.co/owner/name and for the address of a page or a file on
// the hub; anything else as it is. Throws Error for an address that is not a model's main branch.
std::string without_address(const std::string& name, const HubSettings& settings);

enum class NameMatch {
  kWhole,    // only the owner, the tag and capitals may be left out
  kOpening,  // its first words are enough
};

// Which of `names` the user may mean. Only the closest kind of match is given.
std::vector<std::string> match_names(std::string_view given, std::span<const std::string> names,
                                     NameMatch least);

// As without_address, and a short name becomes that of the one downloaded model that it fits. An
// existing path stays as it is. Throws Error if a short name fits several.
std::string full_model_name(const std::string& name, const HubSettings& settings);

}  // namespace pd
