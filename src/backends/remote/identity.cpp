#include "backends/remote/identity.h"

#include <fmt/format.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "backends/remote/weights.h"
#include "model/config_rules.h"
#include "model/spec_identity.h"

namespace pd::remote {
namespace {

// A file of another format may hold the same setting with other rounding.
bool same_value(const Json& ours, const Json& theirs) {
  if (!ours.is_number_float() || !theirs.is_number()) return ours == theirs;
  return std::abs(ours.get<double>() - theirs.get<double>()) <= 1e-4 * std::abs(ours.get<double>());
}

// Text from the other machine stays out of our messages.
std::string shown(const Json& value) {
  if (value.is_number_float()) return fmt::format("{:g}", value.get<double>());
  if (value.is_array()) return std::to_string(value.size());
  return value.is_null() ? "absent" : value.is_object() || value.is_string() ? "set" : value.dump();
}

// The first setting under `path` that differs, or "".
std::string find_other_setting(const Json& ours, const Json& theirs, const std::string& path) {
  const bool same_form = ours.type() == theirs.type() && ours.size() == theirs.size();
  if (ours.is_structured() && same_form) {
    std::size_t index = 0;
    for (const auto& [key, value] : ours.items()) {
      const Json& other = ours.is_array() ? theirs[index++] : theirs.at(key);
      std::string found = find_other_setting(value, other, path.empty() ? key : path + "." + key);
      if (!found.empty()) return found;
    }
    return "";
  }
  if (same_value(ours, theirs)) return "";
  const std::string there = shown(theirs);
  if (there == shown(ours))
    return fmt::format("the model differs in {}", path.empty() ? "kind" : path);
  return fmt::format("the model differs ({} is {} there and {} here)", path, there, shown(ours));
}

// The KV of the tokens that both then have is the same, and a worker refuses any other token.
bool one_lacks_last_rows(const Json& our_vocab, const Json& their_vocab) {
  if (!their_vocab.is_number_integer() || their_vocab < 1 || their_vocab > kMaxWidth) return false;
  const int ours = our_vocab;
  const int theirs = their_vocab;
  return std::min(ours, theirs) == rows_that_all_keep(std::max(ours, theirs));
}

}  // namespace

Json describe_model(const Model& model, int threads) {
  Json spec = spec_identity(model.spec);
  spec.erase("head");
  Json description = {{"spec", std::move(spec)}, {"weights", describe_weights(model, threads)}};
  if (model.spec.kv_type == KvType::kQ8) description["kv"] = "q8";
  return description;
}

std::string machine_id() {
  std::array<char, 256> name = {};
  ::gethostname(name.data(), name.size() - 1);
  const std::string text = name.data() + describe_machine();
  return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size()));
}

std::string find_mismatch(const Json& ours, const Json& theirs, bool allow_coarser) {
  try {
    Json spec = ours.at("spec");
    const Json& their_vocab = theirs.at("spec").at("vocab");
    if (one_lacks_last_rows(spec.at("vocab"), their_vocab)) spec["vocab"] = their_vocab;
    std::string found = find_other_setting(spec, theirs.at("spec"), "");
    if (!found.empty()) return found + "; load the same model on both sides";
    found = find_other_weights(ours.at("weights"), theirs.at("weights"));
    if (!found.empty() || allow_coarser) return found;
    if (theirs.contains("kv") && !ours.contains("kv")) {
      return "it runs with --kv q8, which changes answers; use the same --kv on both sides, or add "
             "--allow-coarser-peer here";
    }
    return find_coarser_weights(ours.at("weights"), theirs.at("weights"));
  } catch (const Json::exception&) {
    return "its description of the model is malformed; run the same release on both sides";
  }
}

}  // namespace pd::remote
