#include "model/hub/gguf_names.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/part_name.h"
#include "model/hub/names.h"

namespace pd::hub {
namespace {

constexpr std::string_view kExtension = ".gguf";
constexpr std::string_view kBreaks = "-./";  // between the words of a name
constexpr auto kNowhere = std::string_view::npos;
constexpr std::size_t kMaxListed = 40;

bool is_plain_path(std::string_view path) {
  for (std::size_t slash = path.find('/'); slash != kNowhere; slash = path.find('/')) {
    if (!is_plain_name(path.substr(0, slash))) return false;
    path.remove_prefix(slash + 1);
  }
  return is_plain_name(path);
}

// An underscore may come before a tag but not after it, or Q4_0 would choose Q4_0_4_4.
bool has_word(std::string_view name, std::string_view word) {
  for (std::size_t at = name.find(word); at != kNowhere; at = name.find(word, at + 1)) {
    const std::size_t end = at + word.size();
    const bool opens = at == 0 || name[at - 1] == '_' || kBreaks.find(name[at - 1]) != kNowhere;
    if (opens && (end == name.size() || kBreaks.find(name[end]) != kNowhere)) return true;
  }
  return false;
}

}  // namespace

std::vector<GgufModel> gguf_models(const FileNames& listing) {
  std::map<std::string, std::vector<std::string>> by_stem;
  for (const std::string& name : listing) {
    const std::string lower = lower_case(name);
    if (!lower.ends_with(kExtension) || !is_plain_path(name) || has_word(lower, "mmproj")) continue;
    if (const std::optional<PartName> part = PartName::parse(name); !part) {
      by_stem[name.substr(0, name.size() - kExtension.size())] = {name};
    } else if (std::vector<std::string>& files = by_stem[part->stem]; files.empty()) {
      // Past a part that is missing, which the caller will report, there is no use in going on.
      for (int number = 1; number <= part->count; ++number) {
        if (!listing.contains(files.emplace_back(part->sibling(number)))) break;
      }
    }
  }
  std::vector<GgufModel> models;
  models.reserve(by_stem.size());
  for (auto& [stem, files] : by_stem) models.push_back({stem, std::move(files)});
  return models;
}

std::vector<GgufModel> match_tag(const std::vector<GgufModel>& models, std::string_view tag) {
  const std::string word = lower_case(tag);
  std::vector<GgufModel> matches;
  for (const GgufModel& model : models) {
    const std::string stem = lower_case(model.stem);
    const auto is_named = [&](const std::string& file) { return lower_case(file) == word; };
    if (stem == word || std::ranges::any_of(model.files, is_named)) return {model};
    if (has_word(stem, word)) matches.push_back(model);
  }
  return matches;
}

std::string shortest_tag(const GgufModel& model, const std::vector<GgufModel>& all) {
  for (std::size_t at = model.stem.size(); at-- > 0;) {
    if (kBreaks.find(model.stem[at]) == kNowhere) continue;
    const std::vector<GgufModel> matches = match_tag(all, model.stem.substr(at + 1));
    if (matches.size() == 1 && matches[0].stem == model.stem) return model.stem.substr(at + 1);
  }
  return model.stem;
}

std::string list_tags(const std::vector<GgufModel>& some, const std::vector<GgufModel>& all) {
  std::vector<std::string> tags(std::min(some.size(), kMaxListed));
  for (std::size_t i = 0; i < tags.size(); ++i) tags[i] = shortest_tag(some[i], all);
  return fmt::format("{}{}", fmt::join(tags, ", "), some.size() > kMaxListed ? ", ..." : "");
}

}  // namespace pd::hub
