#include "backends/remote/identity.h"

#include <fmt/format.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "backends/remote/weights.h"

namespace pd::remote {
namespace {

bool close(const Json& ours, const Json& theirs, double tolerance) {
  return std::abs(ours.get<double>() - theirs.get<double>()) <=
         tolerance * std::abs(ours.get<double>());
}

bool same_rope(const Json& ours, const Json& theirs) {
  const auto same = [](const Json& a, const Json& b) { return close(a, b, 1e-4); };
  const Json& a = ours.at("frequencies");
  const Json& b = theirs.at("frequencies");
  return same(ours.at("scale"), theirs.at("scale")) &&
         std::equal(a.begin(), a.end(), b.begin(), b.end(), same);
}

std::string find_other_settings(const Json& ours, const Json& theirs) {
  for (const auto& [name, size] : ours.at("shape").items()) {
    if (const int other = theirs.at("shape").at(name); other != size) {
      return fmt::format("the model's shape differs ({} is {} there and {} here)", name, other,
                         size.dump());
    }
  }
  if (ours.at("windows") != theirs.at("windows")) return "the sliding windows differ";
  if (!close(ours.at("norm_eps"), theirs.at("norm_eps"), 1e-3)) return "the norms' epsilon differs";
  if (!same_rope(ours.at("rope"), theirs.at("rope"))) return "the RoPE settings differ";
  return "";
}

}  // namespace

Json describe_model(const Model& model, int threads) {
  const ModelSpec& spec = model.spec;
  return {{"shape",
           {{"vocab", spec.vocab},
            {"hidden", spec.hidden},
            {"intermediate", spec.intermediate},
            {"layers", spec.layers},
            {"heads", spec.heads},
            {"kv_heads", spec.kv_heads},
            {"head_dim", spec.head_dim},
            {"qkv_bias", static_cast<int>(spec.qkv_bias)},
            {"qk_norm", static_cast<int>(spec.qk_norm)}}},
          {"windows", spec.windows},
          {"norm_eps", spec.norm_eps},
          {"rope", {{"frequencies", spec.rope.frequencies}, {"scale", spec.rope.scale}}},
          {"weights", describe_weights(model, threads)}};
}

std::string machine_id() {
  std::array<char, 256> name = {};
  ::gethostname(name.data(), name.size() - 1);
  const std::string text = name.data() + describe_machine();
  return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size()));
}

std::string find_mismatch(const Json& ours, const Json& theirs, bool allow_coarser) {
  try {
    std::string found = find_other_settings(ours, theirs);
    if (!found.empty()) return found + "; load the same model on both sides";
    found = find_other_weights(ours.at("weights"), theirs.at("weights"));
    if (!found.empty() || allow_coarser) return found;
    return find_coarser_weights(ours.at("weights"), theirs.at("weights"));
  } catch (const Json::exception&) {
    return "its description of the model is malformed; run the same release on both sides";
  }
}

}  // namespace pd::remote
