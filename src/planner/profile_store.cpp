#include "planner/profile_store.h"

#include <ctime>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/files.h"
#include "base/json.h"

namespace pd::planner {
namespace {

constexpr int kFormat = 1;
constexpr int kMostPositions = 1 << 30;
// Another machine, and the way to it, change without our knowing.
constexpr std::int64_t kLocalSeconds = 30 * 24 * 3600;
constexpr std::int64_t kRemoteSeconds = 600;

Json samples_json(const std::vector<Sample>& samples) {
  Json list = Json::array();
  for (const auto [tokens, ms] : samples) list.push_back({tokens.begin, tokens.end, ms});
  return list;
}

double number(const Json& json, double least, double most) {
  const double value = json;
  if (!(value >= least && value <= most)) fail("a number is out of range");
  return value;
}

int count(const Json& json, int least, int most) {
  return static_cast<int>(number(json, least, most));
}

std::vector<Sample> samples_from(const Json& list) {
  std::vector<Sample> samples;
  for (const Json& one : list) {
    const int begin = count(one.at(0), 0, kMostPositions);
    samples.push_back(
        {{begin, count(one.at(1), begin + 1, kMostPositions)}, number(one.at(2), 1e-6, 1e12)});
  }
  return samples;
}

Profile profile_from(const Json& json) {
  return {.capacity = {.context = count(json.at("context"), 1, INT_MAX),
                       .step_tokens = count(json.at("step_tokens"), 1, INT_MAX),
                       .layer_group = count(json.at("layer_group"), 1, kMostPositions),
                       .holds_kv = json.at("holds_kv"),
                       .chunk = count(json.at("chunk"), 1, kMostPositions)},
          .reads = samples_from(json.at("reads")),
          .answers = samples_from(json.at("answers")),
          .link_bytes_a_ms = number(json.at("link_bytes_a_ms"), 0, 1e15),
          .load_ms = number(json.at("load_ms"), 0, 1e12),
          .measured_at = static_cast<std::int64_t>(number(json.at("measured_at"), 0, 1e15))};
}

Json profile_json(const Profile& profile) {
  const Capacity& capacity = profile.capacity;
  return {{"context", capacity.context},
          {"step_tokens", capacity.step_tokens},
          {"layer_group", capacity.layer_group},
          {"holds_kv", capacity.holds_kv},
          {"chunk", capacity.chunk},
          {"reads", samples_json(profile.reads)},
          {"answers", samples_json(profile.answers)},
          {"link_bytes_a_ms", profile.link_bytes_a_ms},
          {"load_ms", profile.load_ms},
          {"measured_at", profile.measured_at}};
}

}  // namespace

Profiles read_profiles(const std::filesystem::path& file) {
  Profiles profiles;
  try {
    const Json document = read_json_object(file);
    if (document.at("version") != kFormat) return {};
    for (const auto& [key, json] : document.at("devices").items()) {
      Profile profile = profile_from(json);
      const std::int64_t age = std::time(nullptr) - profile.measured_at;
      if (age < (profile.capacity.holds_kv ? kLocalSeconds : kRemoteSeconds)) {
        profiles[key] = std::move(profile);
      }
    }
  } catch (const std::exception&) {
    return {};
  }
  return profiles;
}

void write_profiles(const std::filesystem::path& file, const Profiles& profiles) {
  Json devices = Json::object();
  for (const Profiles& some : {read_profiles(file), profiles}) {
    for (const auto& [key, profile] : some) devices[key] = profile_json(profile);
  }
  std::error_code ignored;  // write_file names the cause
  std::filesystem::create_directories(file.parent_path(), ignored);
  write_file(file, Json{{"version", kFormat}, {"devices", devices}}.dump(
                       -1, ' ', false, Json::error_handler_t::replace));
}

}  // namespace pd::planner
