#include "backends/remote/weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "backends/remote/fingerprint.h"
#include "base/random.h"
#include "model/row_view.h"

namespace pd::remote {
namespace {

constexpr const char* kSpareRows = "the last rows of model.embed_tokens.weight";

constexpr int kSampleRows = 16;
constexpr int kSamplesPerRow = 4;
constexpr float kLeastF16Error = 0x1p-25F;  // half the distance between its subnormals

// The share of weights that may lie further from their originals than the nearest code would. At 8
// bits a scale follows from the largest weight. With fewer, quantisers search for one: they clip
// weights, and refit it after the codes are chosen. With an importance matrix, llama.cpp leaves
// about 1% there.
constexpr double kStraysUnsearched = 0.005;
constexpr double kStraysSearched = 0.05;

int significant_bits(DType type) { return type == DType::kF32 ? 24 : type == DType::kF16 ? 11 : 8; }

// Greater is finer: bits, then fewer weights to a scale (so negated), then whether there are mins.
using Precision = std::array<int, 3>;

// A plain number counts with the 8 bits of bf16's exponent, so that only its digits decide.
Precision precision_of(DType type) { return {8 + significant_bits(type), -1, 0}; }

Precision precision_of(const Matrix& matrix) {
  if (!matrix.quantised) return precision_of(matrix.type);
  const Scheme& scheme = matrix.quantised->scheme();
  return {scheme.bits, -scheme.group, scheme.affine};
}

// One name of an affine type may stand for several layouts.
std::string exact_type(const Matrix& matrix) {
  if (!matrix.quantised || !matrix.quantised->scheme().affine) return matrix.type_name();
  return fmt::format("{}/{}/{}", matrix.type_name(), matrix.quantised->scheme().group,
                     name_of(matrix.type));
}

Json hashes_of(const Matrix& stored, const Fingerprint& print) {
  const auto hex = [](std::uint64_t hash) { return fmt::format("{:016x}", hash); };
  Json hashes = {{exact_type(stored), hex(print.stored)}};
  if (stored.quantised) return hashes;
  hashes["common"] = hex(print.common);
  if (stored.type == DType::kF32) {
    hashes["bf16"] = hex(print.as_bf16);
    hashes["f16"] = hex(print.as_f16);
  }
  return hashes;
}

// How far the weights of a row are from their originals at most, if each took the nearest code.
class RoundingErrors {
 public:
  RoundingErrors(const Matrix& stored, int row)
      : coded_(stored.quantised->scheme(), stored.cols),
        steps_(stored.cols / coded_.scheme.group),
        offsets_(steps_.size()) {
    stored.quantised->decode(row, coded_);
    coded_.factors(steps_.data(), offsets_.data());
  }

  float at(std::size_t col) const {
    const Scheme& scheme = coded_.scheme;
    const int code = coded_.codes[col];
    if (!scheme.whole()) return std::abs(steps_[col / scheme.group]) * widest_gap(scheme, code);
    const bool clipped = scheme.bits < 8 && (code == 0 || code == (1 << scheme.bits) - 1);
    const float step = std::abs(steps_[col / scheme.group]);
    const auto multiple = static_cast<float>(std::abs(code - scheme.zero()));
    // The factors are rounded too.
    const float reach = multiple * step + std::abs(offsets_[col / scheme.group]);
    return (clipped ? step : step / 2) + std::ldexp(reach, -significant_bits(scheme.scale_type)) +
           multiple * kLeastF16Error;
  }

 private:
  // From a code's value to the further of its neighbours.
  static float widest_gap(const Scheme& scheme, int code) {
    float below = 0;
    float above = 0;
    for (int other = 0; other < 1 << scheme.bits; ++other) {
      const float gap = scheme.value(other) - scheme.value(code);
      float& nearest = gap < 0 ? below : above;
      if (std::abs(gap) > 0 && (nearest == 0 || std::abs(gap) < nearest)) nearest = std::abs(gap);
    }
    return std::max(below, above);
  }

  CodedRow coded_;
  std::vector<float> steps_;    // [groups]
  std::vector<float> offsets_;  // [groups]
};

void add_samples(const Matrix& stored, std::uint64_t seed, Json& description) {
  const auto finite = [](float value) { return std::isfinite(value) ? value : 0; };
  std::vector<float> values(stored.cols);
  std::optional<RoundingErrors> errors;
  std::uint64_t draws = 0;
  for (int i = 0; i < kSampleRows; ++i) {
    const int row = static_cast<int>(random_bits(seed, draws++) % stored.rows);
    stored.read_row(row, values.data());
    if (stored.quantised) errors.emplace(stored, row);
    for (int j = 0; j < kSamplesPerRow; ++j) {
      const std::size_t col = random_bits(seed, draws++) % stored.cols;
      description["values"].push_back(finite(values[col]));
      if (errors) description["errors"].push_back(finite(errors->at(col)));
    }
  }
  stored.release({0, stored.rows});
  if (!stored.quantised) return;
  const Scheme& scheme = stored.quantised->scheme();
  description["strays"] = scheme == symmetric_scheme(8) ? kStraysUnsearched : kStraysSearched;
}

// `used` is what the model made of `stored` as it loaded.
Json describe_tensor(const Matrix& stored, const Matrix& used, const Fingerprint& print,
                     std::uint64_t seed) {
  Json description = {{"type", exact_type(stored)}, {"hashes", hashes_of(stored, print)}};
  Precision precision = precision_of(stored);
  std::string name = stored.type_name();
  if (!stored.quantised) {
    description["digits"] = significant_bits(print.needs);
    precision = precision_of(print.needs);
    if (print.needs != stored.type && stored.rows > 1)
      name = fmt::format("{} kept as {}", name_of(print.needs), name);
  }
  if (precision_of(used) < precision) {
    precision = precision_of(used);
    name = used.type_name();
  }
  description["precision"] = precision;
  description["precision_name"] = name;
  add_samples(stored, seed, description);
  return description;
}

// Sampled values that are further apart than rounding explains, and how many to expect at most.
struct Strays {
  int found = 0;
  double expected = 0;

  bool too_many() const { return found > expected + 6 * std::sqrt(expected); }
};

// Half the distance to the next number that has `digits` significant bits.
double half_step(double value, int digits) {
  return kLeastF16Error + (value == 0 ? 0 : std::ldexp(1.0, std::ilogb(value) - digits));
}

Strays count_strays(const Json& ours, const Json& theirs) {
  // A quantised file may have been made from a 16-bit copy of plain numbers that have more digits.
  const bool both_plain = ours.contains("digits") && theirs.contains("digits");
  const auto error = [&](const Json& side, std::size_t i) {
    if (!side.contains("digits")) return side.at("errors").at(i).get<double>();
    return half_step(side.at("values").at(i), both_plain && side.at("digits") != 8 ? 11 : 8);
  };
  const Json& values = ours.at("values");
  const double share = std::max(ours.value("strays", 0.0), theirs.value("strays", 0.0));
  Strays strays = {0, std::min(share, kStraysSearched) * static_cast<double>(values.size())};
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double apart = values[i].get<double>() - theirs.at("values").at(i).get<double>();
    strays.found += std::abs(apart) > error(ours, i) + error(theirs, i);
  }
  return strays;
}

// Whether f16's last digits are in general use, and not only in a few values that were changed.
bool is_true_f16(const Json& side) {
  const auto fits_bf16 = [](const Json& value) {
    int exponent = 0;
    return std::fmod(std::frexp(value.get<double>(), &exponent) * 256, 1) == 0;
  };
  const Json& values = side.at("values");
  return side.at("digits") == 11 &&
         2 * std::count_if(values.begin(), values.end(), fits_bf16) < std::ssize(values);
}

// Whether the two are one tensor, if hashes alone can tell.
std::optional<bool> same_by_hash(const Json& ours, const Json& theirs) {
  const auto agree = [&](const std::string& key) {
    return ours.at("hashes").at(key) == theirs.at("hashes").at(key);
  };
  const std::string our_type = ours.at("type");
  const std::string their_type = theirs.at("type");
  if (our_type == their_type) return agree(our_type);
  if (!ours.contains("digits") || !theirs.contains("digits")) return std::nullopt;

  // Either one is the other rounded or widened, which between f16 and bf16 leaves the tiniest
  // values to the samples,
  if (our_type == "f32" && agree(their_type)) return true;
  if (their_type == "f32" && agree(our_type)) return true;
  const bool we_are_short = ours.at("digits") == 8;
  if (!we_are_short && theirs.at("digits") != 8) return false;
  if ((our_type == "f16" || their_type == "f16") && agree("common")) return std::nullopt;
  // or both are rounded from a third, and then rounding the f16 again need not give the bf16.
  if (is_true_f16(we_are_short ? theirs : ours)) return std::nullopt;
  return false;
}

// Text from the other machine, fit for one line of ours.
std::string printable(const Json& text) {
  std::string name = text.get<std::string>().substr(0, 40);
  std::ranges::replace_if(name, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return name;
}

std::string weights_differ(const std::string& name, const Json& ours, const Json& theirs) {
  const auto type = [&](const Json& side) {
    const std::string exact = printable(side.at(name).at("type"));
    return exact.substr(0, exact.find('/'));
  };
  if (ours.at(name).at("type") == theirs.at(name).at("type")) {
    return fmt::format(
        "the weights differ, first in {}, which both sides store as {}; load the same file on both",
        name, type(ours));
  }
  return fmt::format(
      "the weights differ in {} by more than rounding explains ({} there and {} here); load the "
      "same model on both sides",
      name, type(theirs), type(ours));
}

}  // namespace

int rows_that_all_keep(int vocab) {
  constexpr int kMultiple = 128;
  return vocab < kMultiple ? vocab : vocab - vocab % kMultiple;
}

Json describe_weights(const Model& model, int threads) {
  std::vector<Matrix> stored;
  stored.reserve(model.stored.size());
  for (const auto& [name, tensor] : model.stored) stored.push_back(tensor);

  // These come in the same order, with vectors between them, which are never rounded.
  std::vector<const Matrix*> matrices = {&model.embedding};
  for (const LayerWeights& layer : model.layers) {
    for (const Matrix* matrix : layer.matrices()) matrices.push_back(matrix);
  }
  if (model.input_table.rows > 0) matrices.insert(matrices.begin() + 1, &model.input_table);
  const std::size_t tables = model.input_table.rows > 0 ? 2 : 1;
  std::vector<const Matrix*> used(stored.size());            // null for a vector
  std::map<std::string, std::vector<std::size_t>> parts_of;  // a layer's experts share a name
  auto next = matrices.begin();
  for (std::size_t i = 0; i < stored.size(); ++i) {
    if (next != matrices.end() && (*next)->rows == stored[i].rows &&
        (*next)->cols == stored[i].cols)
      used[i] = *next++;
    parts_of[model.stored[i].first].push_back(i);
  }

  Matrix spare = stored.front();
  std::unique_ptr<Quantised> spare_codes;
  if (const int kept = rows_that_all_keep(spare.rows); kept < spare.rows) {
    stored.front().rows = kept;
    spare.rows -= kept;
    if (spare.quantised) {
      spare_codes = make_row_view(*spare.quantised, kept, 1);
      spare.quantised = spare_codes.get();
    } else {
      spare.data = spare.row(kept);
    }
    parts_of[kSpareRows] = {stored.size()};
    stored.push_back(spare);
    used.push_back(&model.embedding);
  }
  const std::vector<Fingerprint> prints = fingerprints(stored, threads);

  Json weights = Json::object();
  std::vector<Json*> vectors;
  Precision finest = precision_of(DType::kBF16);  // of the layers' matrices, or that
  for (const auto& [name, parts] : parts_of) {
    Fingerprint print = prints[parts.front()];
    for (std::size_t part = 1; part < parts.size(); ++part) print.add(prints[parts[part]], part);
    // The hashes cover every part, and the samples come from one.
    const std::size_t i = parts[random_bits(0, parts.front()) % parts.size()];
    Json& tensor = weights[name] =
        describe_tensor(stored[i], used[i] ? *used[i] : stored[i], print, i);
    if (!used[i]) vectors.push_back(&tensor);
    if (used[i] && i >= tables && name != kSpareRows)
      finest = std::max(finest, tensor["precision"].get<Precision>());
  }
  // A 4-bit file keeps its norms in f32, which must not make a bf16 copy the coarser one.
  for (Json* vector : vectors) {
    (*vector)["precision"] = std::min(finest, (*vector)["precision"].get<Precision>());
  }
  return weights;
}

std::string find_other_weights(const Json& ours, const Json& theirs) {
  // A change too slight to show in one tensor's samples may show in those of all that share a type.
  struct Pool {
    Strays strays;
    int most = 0;
    std::string worst;
  };
  std::map<std::pair<std::string, std::string>, Pool> pools;
  for (const auto& [name, tensor] : ours.items()) {
    if (name == kSpareRows && !theirs.contains(name)) continue;
    const Json& other = theirs.at(name);
    if (const std::optional<bool> same = same_by_hash(tensor, other)) {
      if (*same) continue;
      return weights_differ(name, ours, theirs);
    }
    const Strays strays = count_strays(tensor, other);
    if (strays.too_many()) return weights_differ(name, ours, theirs);
    Pool& pool = pools[{tensor.at("type").get<std::string>(), other.at("type").get<std::string>()}];
    pool.strays = {pool.strays.found + strays.found, pool.strays.expected + strays.expected};
    if (strays.found > pool.most) pool = {pool.strays, strays.found, name};
  }
  for (const auto& [types, pool] : pools) {
    if (pool.strays.too_many()) return weights_differ(pool.worst, ours, theirs);
  }
  return "";
}

std::string find_coarser_weights(const Json& ours, const Json& theirs) {
  std::optional<std::pair<Precision, std::string>> coarsest;
  for (const auto& [name, tensor] : ours.items()) {
    if (name == kSpareRows && !theirs.contains(name)) continue;
    const auto there = theirs.at(name).at("precision").get<Precision>();
    if (there < tensor.at("precision").get<Precision>() && (!coarsest || there < coarsest->first))
      coarsest.emplace(there, name);
  }
  if (!coarsest) return "";
  const std::string& name = coarsest->second;
  return fmt::format(
      "its weights are coarser than ours ({} is {} there and {} here), which changes answers; give "
      "it weights as fine as ours, or add --allow-coarser-peer here",
      name, printable(theirs.at(name).at("precision_name")),
      printable(ours.at(name).at("precision_name")));
}

}  // namespace pd::remote
