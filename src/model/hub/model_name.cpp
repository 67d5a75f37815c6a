#include "model/hub/model_name.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <functional>

#include "base/error.h"
#include "model/hub/names.h"
#include "model/hub/stored.h"

namespace pd {
namespace {

// Takes the text up to the first of `marks`, and that mark, off `text`.
std::string_view take_until(std::string_view& text, std::string_view marks) {
  const std::string_view first = text.substr(0, text.find_first_of(marks));
  text.remove_prefix(std::min(first.size() + 1, text.size()));
  return first;
}

std::string_view without_scheme(std::string_view address) {
  for (const std::string_view opening : {"https://", "http://", "www."}) {
    if (address.starts_with(opening)) address.remove_prefix(opening.size());
  }
  return address;
}

std::string name_in_address(const std::string& address, std::string_view query) {
  std::string_view path = take_until(query, "?#");
  const std::string owner(take_until(path, "/"));
  std::string name = fmt::format("{}/{}", owner, take_until(path, "/"));
  if (owner == "datasets" || owner == "spaces" || owner == "collections" ||
      !hub::is_model_id(name.substr(0, name.find(':')))) {
    fail("{:?} is not the address of a model; give one such as hf.co/owner/name", address);
  }
  if (name.find(':') != std::string::npos && !path.empty()) return fmt::format("{}/{}", name, path);

  const std::string_view view = take_until(path, "/");
  if (view == "tree" || view == "blob" || view == "resolve") {
    if (const std::string_view branch = take_until(path, "/"); branch != "main")
      fail("only a model's main branch is downloaded, not {:?}; give its folder instead", branch);
    if (path.ends_with('/')) path.remove_suffix(1);
    const bool is_tag = view == "tree" || lower_case(path).ends_with(".gguf");
    if (is_tag && !path.empty()) return fmt::format("{}:{}", name, path);
  }
  while (!query.empty()) {
    std::string_view value = take_until(query, "&#");
    if (take_until(value, "=") == "show_file_info" && value.ends_with(".gguf"))
      return fmt::format("{}:{}", name, value);
  }
  return name;
}

struct NameParts {
  explicit NameParts(std::string_view whole) {
    std::string_view id = take_until(whole, ":");
    if (id.find('/') != std::string_view::npos) owner = lower_case(take_until(id, "/"));
    model = lower_case(id);
    tag = lower_case(whole);
  }

  std::string owner, model, tag;
};

}  // namespace

std::string without_address(const std::string& name, const HubSettings& settings) {
  const std::string_view address = without_scheme(name);
  const std::string mirror = fmt::format("{}/", without_scheme(settings.endpoint));
  for (const std::string_view host : {"hf.co/", "huggingface.co/", mirror.c_str()}) {
    if (lower_case(address).starts_with(host))
      return name_in_address(name, address.substr(host.size()));
  }
  return name;
}

std::vector<std::string> match_names(std::string_view given, std::span<const std::string> names,
                                     NameMatch least) {
  if (std::ranges::count(names, given) > 0) return {std::string(given)};
  const NameParts wanted(given);
  const auto opens = [&](const std::string& model) {
    return model.starts_with(wanted.model + "-") || model.starts_with(wanted.model + "_");
  };
  const std::array<std::function<bool(const NameParts&)>, 3> kinds = {
      [&](const NameParts& one) { return one.model == wanted.model && one.tag == wanted.tag; },
      [&](const NameParts& one) { return one.model == wanted.model; },
      [&](const NameParts& one) { return least == NameMatch::kOpening && opens(one.model); }};
  std::vector<std::string> matches;
  for (const auto& fits : kinds) {
    std::ranges::copy_if(names, std::back_inserter(matches), [&](const std::string& name) {
      const NameParts one(name);
      return fits(one) && (wanted.owner.empty() || one.owner == wanted.owner) &&
             (wanted.tag.empty() || one.tag == wanted.tag);
    });
    if (!matches.empty()) break;
  }
  return matches;
}

std::string full_model_name(const std::string& name, const HubSettings& settings) {
  if (std::error_code ignored; std::filesystem::exists(name, ignored)) return name;
  if (name.empty() || name.find('/') < name.find(':') || name.find("://") != std::string::npos)
    return without_address(name, settings);
  std::vector<std::string> names;
  for (const StoredModel& model : stored_models(settings)) {
    if (!model.path.empty()) names.push_back(model.name);
  }
  const std::vector<std::string> matches = match_names(name, names, NameMatch::kOpening);
  if (matches.size() > 1) fail("{:?} fits several models: {}", name, fmt::join(matches, ", "));
  return matches.empty() ? name : matches.front();
}

}  // namespace pd
