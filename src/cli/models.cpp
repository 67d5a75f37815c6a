// pull, list and rm.

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/utf8.h"
#include "cli/commands.h"
#include "cli/report.h"
#include "cli/suggest.h"
#include "engine/downloads.h"
#include "model/hub/model_name.h"

namespace pd::cli {
namespace {

std::string note_on(const Download& download) {
  if (!download.model) {
    return "a Core ML export of " +
           (download.export_of.empty() ? "an unknown model" : download.export_of.string());
  }
  const std::string obstacle = obstacle_to(*download.model);
  std::string note = obstacle.empty() ? "" : "cannot run: " + obstacle;
  if (download.export_bytes > 0)
    append(note, fmt::format("with {} of Core ML exports", format_bytes(download.export_bytes)),
           "; ");
  return note;
}

OrderedJson download_json(const Download& download) {
  OrderedJson json = {{"name", download.name},
                      {"bytes", download.bytes()},
                      {"export_bytes", download.export_bytes},
                      {"note", note_on(download)}};
  if (download.model && !download.model->path.empty()) json["path"] = download.model->path.string();
  return json;
}

void print_downloads(const std::vector<Download>& downloads, bool json, Console& console) {
  OrderedJson list = OrderedJson::array();
  std::size_t width = 0;
  for (const Download& download : downloads) {
    list.push_back(download_json(download));
    width = std::max(width, download.name.size());
  }
  if (json) return print_json({{"models", list}}, console);
  for (const OrderedJson& one : list) {
    std::string line = fmt::format("{:{}}  {:>10}", one["name"].get<std::string>(), width,
                                   format_bytes(one["bytes"]));
    if (const std::string note = one["note"]; !note.empty()) line += "  " + note;
    console.print(line + "\n");
  }
}

// Never by its first words alone, since a wrong guess would cost a download.
const Download& named_download(const std::string& given, const std::vector<Download>& all,
                               const HubSettings& settings) {
  std::vector<std::string> names(all.size());
  std::ranges::transform(all, names.begin(), &Download::name);
  const std::string name = without_address(given, settings);
  const std::vector<std::string> matches = match_names(name, names, NameMatch::kWhole);
  if (matches.size() == 1) return *std::ranges::find(all, matches.front(), &Download::name);
  if (matches.size() > 1)
    fail("{:?} fits several downloads; name one of {}", given, fmt::join(matches, ", "));
  if (std::error_code ignored; std::filesystem::exists(given, ignored))
    fail("{} is a path, and rm deletes only what `pd-engine list` shows, by name", given);
  const std::vector<std::string> near = match_names(name, names, NameMatch::kOpening);
  fail(
      "{:?} has not been downloaded; {}", given,
      did_you_mean(near.size() == 1 ? near.front() : name, names).value_or("see `pd-engine list`"));
}

}  // namespace

int pull_command(const Arguments& arguments, Console& console) {
  std::vector<std::filesystem::path> paths;
  for (const std::string& name : arguments.models) {
    if (std::error_code ignored; std::filesystem::exists(name, ignored))
      fail("{} is here already, and needs no download; use it by that path", name);
    EngineOptions options = arguments.engine;
    options.model = name;
    paths.push_back(std::filesystem::absolute(find_files(options)).lexically_normal());
  }
  std::vector<Download> pulled = list_downloads(arguments.engine.hub());
  std::erase_if(pulled, [&](const Download& one) {
    return !one.model ||
           std::ranges::none_of(paths, std::bind_front(&StoredModel::was_at, &*one.model));
  });
  print_downloads(pulled, arguments.json, console);
  return 0;
}

int list_command(const Arguments& arguments, Console& console) {
  const std::vector<Download> all = list_downloads(arguments.engine.hub());
  print_downloads(all, arguments.json, console);
  if (all.empty())
    console.info("no model has been downloaded; get one with `pd-engine pull MODEL`");
  return 0;
}

int rm_command(const Arguments& arguments, Console& console) {
  const HubSettings settings = arguments.engine.hub();
  std::map<std::string, std::uint64_t> doomed;
  std::vector<std::string> described;
  const std::vector<Download> all = list_downloads(settings);
  for (const std::string& given : arguments.models) {
    const Download& one = named_download(given, all, settings);
    if (doomed.emplace(one.name, one.bytes()).second)
      described.push_back(fmt::format("{} ({})", one.name, format_bytes(one.bytes())));
  }
  if (!arguments.yes &&
      !console.confirm(fmt::format("Delete {}? Other programs share these downloads.",
                                   fmt::join(described, ", ")))) {
    fail("nothing was deleted; answer y, or pass --yes");
  }

  OrderedJson removed = OrderedJson::array();
  for (const auto& [name, bytes] : doomed) {
    // Afresh, since the question may have waited while other downloads came.
    for (const Download& one : list_downloads(settings)) {
      if (one.name == name) remove_download(one, settings);
    }
    console.info(fmt::format("deleted {} ({})", name, format_bytes(bytes)));
    removed.push_back({{"name", name}, {"bytes", bytes}});
  }
  if (arguments.json) print_json({{"removed", removed}}, console);
  return 0;
}

}  // namespace pd::cli
