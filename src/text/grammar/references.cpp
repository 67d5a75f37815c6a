#include "text/grammar/references.h"

#include <nlohmann/json.hpp>

namespace pd::grammar {
namespace {

const OrderedJson* at_pointer(const OrderedJson& json, const std::string& fragment) {
  std::string pointer;
  for (std::size_t at = 0; at < fragment.size(); ++at) {
    const bool escape =
        fragment[at] == '%' && at + 2 < fragment.size() &&
        fragment.substr(at + 1, 2).find_first_not_of("0123456789abcdefABCDEF") == std::string::npos;
    pointer += escape ? static_cast<char>(std::stoi(fragment.substr(at + 1, 2), nullptr, 16))
                      : fragment[at];
    if (escape) at += 2;
  }
  try {
    return &json.at(OrderedJson::json_pointer(pointer));
  } catch (const OrderedJson::exception&) {
    return nullptr;
  }
}

}  // namespace

void References::scan(const OrderedJson& json, const OrderedJson& outer) {
  if (!json.is_structured()) return;
  const OrderedJson* scope = &outer;
  for (const std::string_view key : {"$id", "id", "$anchor"}) {
    if (!json.contains(key) || !json[key].is_string()) continue;
    std::string name = (key == "$anchor" ? "#" : "") + json[key].get<std::string>();
    if (name.ends_with('#')) name.pop_back();
    if (!name.empty() && name.find('#') == std::string::npos) scope = &json;
    named_.emplace(std::move(name), &json);
  }
  if (json.contains("$ref")) scopes_[&json] = scope;
  for (const OrderedJson& item : json) scan(item, *scope);
}

const OrderedJson* References::find(const OrderedJson& scope, const std::string& target) const {
  const std::size_t mark = std::min(target.find('#'), target.size());
  const std::string fragment = target.substr(std::min(mark + 1, target.size()));
  const bool is_anchor = !fragment.empty() && !fragment.starts_with('/');
  if (mark == 0 && !is_anchor) {
    // Many schemas give their parts an id, and still point from the root.
    const OrderedJson* near = at_pointer(scope, fragment);
    return near ? near : at_pointer(root_, fragment);
  }
  const auto found = named_.find(is_anchor ? target : target.substr(0, mark));
  if (found == named_.end()) return nullptr;
  return is_anchor ? found->second : at_pointer(*found->second, fragment);
}

}  // namespace pd::grammar
