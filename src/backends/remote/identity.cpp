#include "backends/remote/identity.h"

#include <fmt/format.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/random.h"
#include "base/system.h"

namespace pd::remote {
namespace {

constexpr int kSampleSize = 32;
constexpr int kWidestBlock = 256;  // of weights that share a scale, in any file type

double root_mean_square(std::span<const float> values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum / static_cast<double>(values.size()));
}

// A hash would tell a GGUF file from the folder it was made from. So this gives some values, and a
// bound on the root mean square of the error that storing them may have caused.
Json sample(const Matrix& stored, int index) {
  std::vector<float> row(stored.cols);
  stored.read_row(static_cast<int>(random_bits(index, 0) % stored.rows), row.data());
  for (float& value : row) value = std::isfinite(value) ? value : 0;
  const int blocks = std::max(stored.cols / kWidestBlock, 1);
  const std::span block = std::span(row).subspan(random_bits(index, 1) % blocks * kWidestBlock,
                                                 std::min(stored.cols, kWidestBlock));
  const std::span values = block.first(std::min<std::size_t>(block.size(), kSampleSize));

  double error = root_mean_square(values) * (stored.type == DType::kBF16 ? 0x1p-8 : 0x1p-10) + 1e-7;
  if (stored.quantised) {
    const auto [low, high] = std::ranges::minmax(block);
    error += std::ldexp(1.2 * std::max(-low, high), -stored.quantised->scheme().bits);
  }
  return {{"values", std::vector(values.begin(), values.end())}, {"error", error}};
}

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

bool same_sample(const Json& ours, const Json& theirs) {
  std::vector<float> difference = ours.at("values");
  for (std::size_t i = 0; i < difference.size(); ++i) {
    difference[i] -= theirs.at("values").at(i).get<float>();
  }
  return root_mean_square(difference) <=
         ours.at("error").get<double>() + theirs.at("error").get<double>();
}

std::string compare(const Json& ours, const Json& theirs) {
  for (const auto& [name, size] : ours.at("shape").items()) {
    if (const int other = theirs.at("shape").at(name); other != size) {
      return fmt::format("the model's shape differs ({} is {} there and {} here)", name, other,
                         size.dump());
    }
  }
  if (ours.at("windows") != theirs.at("windows")) return "the sliding windows differ";
  if (!close(ours.at("norm_eps"), theirs.at("norm_eps"), 1e-3)) return "the norms' epsilon differs";
  if (!same_rope(ours.at("rope"), theirs.at("rope"))) return "the RoPE settings differ";
  for (const auto& [name, values] : ours.at("weights").items()) {
    if (!same_sample(values, theirs.at("weights").at(name))) {
      return fmt::format("the weights differ, first in {}", name);
    }
  }
  return "";
}

}  // namespace

Json describe_model(const Model& model) {
  const ModelSpec& spec = model.spec;
  Json weights = Json::object();
  int index = 0;
  for (const auto& [name, stored] : model.stored) weights[name] = sample(stored, index++);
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
          {"weights", weights}};
}

std::string machine_id() {
  std::array<char, 256> name = {};
  ::gethostname(name.data(), name.size() - 1);
  const std::string text = name.data() + describe_machine();
  return fmt::format("{:016x}", XXH3_64bits(text.data(), text.size()));
}

std::string find_mismatch(const Json& ours, const Json& theirs) {
  try {
    return compare(ours, theirs);
  } catch (const Json::exception&) {
    return "its description of the model is malformed";
  }
}

}  // namespace pd::remote
