#include "backends/cpu/host_products.h"

#include <algorithm>
#include <unordered_map>

#include "backends/cpu/mlp.h"

namespace pd::cpu {
namespace {

class CpuProducts : public HostProducts {
 public:
  CpuProducts(const Kernels& kernels, std::span<const Matrix* const> matrices, int threads)
      : kernels_(kernels), pool_(threads) {
    std::vector<Weight*> all;
    std::size_t bytes = 0;
    for (const Matrix* matrix : matrices) {
      all.push_back(&(weights_[matrix] = {*matrix}));
      bytes += host_bytes(*matrix, lanes());
    }
    block_ = Buffer(round_up(bytes, std::size_t{2} << 20));
    pack_weights(all, lanes(), threads, block_.data());
  }

  int lanes() const final { return kernels_.lanes; }
  std::span<const std::byte> block() const final { return {block_.data(), block_.size()}; }
  const std::byte* data_of(const Matrix& matrix) const final {
    const Weight& weight = weights_.at(&matrix);
    return weight.panels ? weight.panels : weight.matrix.data;
  }

  void multiply(std::span<const Matrix* const> matrices, const float* x, int rows,
                float* out) final {
    projector_.clear();
    const int input = projector_.add_input({x, rows});
    for (const Matrix* matrix : matrices) {
      projector_.add(input, weights_.at(matrix), {out});
      out += static_cast<std::size_t>(rows) * matrix->rows;
    }
    projector_.run();
  }

  void run_experts(const MlpSpec& spec, std::span<const MlpWeights> experts,
                   std::span<const Choice> choices, const float* x, int rows, float* out) final {
    const std::size_t hidden = experts.front().down.rows;
    const int chosen = static_cast<int>(choices.size()) / rows;
    visits_.clear();
    for (int i = 0; i < std::ssize(choices); ++i) {
      if (choices[i].weight != 0) visits_.push_back(i);
    }
    std::ranges::sort(visits_, {}, [&](int i) { return std::pair(choices[i].expert, i); });
    auto* results = results_.fit<float>(visits_.size() * hidden);
    auto* inputs = inputs_.fit<float>(rows > 1 ? visits_.size() * hidden : 0);
    pool_.run(rows > 1 ? static_cast<int>(visits_.size()) : 0, [&](int visit, int /*thread*/) {
      std::copy_n(x + visits_[visit] / chosen * hidden, hidden, inputs + visit * hidden);
    });

    projector_.clear();
    calls_.clear();
    mlps_.clear();
    mlps_.reserve(visits_.size());
    results_of_.resize(choices.size());
    const int only_row = rows == 1 && !visits_.empty() ? projector_.add_input({x, 1}) : 0;
    for (int first = 0, end = 0; first < std::ssize(visits_); first = end) {
      const int expert = choices[visits_[first]].expert;
      for (; end < std::ssize(visits_) && choices[visits_[end]].expert == expert; ++end)
        results_of_[visits_[end]] = results + end * hidden;
      const MlpWeights& w = experts[expert];
      mlps_.push_back(
          {find(w.gate, w.gate_bias), find(w.up, w.up_bias), find(w.down, w.down_bias)});
      const int input =
          rows == 1 ? only_row : projector_.add_input({inputs + first * hidden, end - first});
      calls_.push_back({&spec, &mlps_.back(), input, {results + first * hidden}});
    }
    if (!calls_.empty()) runner_.run(calls_);

    pool_.run(rows, [&](int row, int /*thread*/) {
      std::fill_n(out + row * hidden, hidden, 0.0F);
      for (int i = row * chosen; i < (row + 1) * chosen; ++i) {
        if (choices[i].weight == 0) continue;
        kernels_.add_scaled(out + row * hidden, results_of_[i], choices[i].weight,
                            static_cast<int>(hidden));
      }
    });
  }

 private:
  Weight find(const Matrix& matrix, std::span<const float> bias) const {
    Weight weight = matrix.rows > 0 ? weights_.at(&matrix) : Weight();
    weight.bias = bias;
    return weight;
  }

  Kernels kernels_;
  ThreadPool pool_;
  Projector projector_{kernels_, pool_, 0};
  Mlps runner_{kernels_, pool_, projector_};
  std::unordered_map<const Matrix*, Weight> weights_;
  Buffer block_;

  std::vector<int> visits_;               // indices of choices, by their expert
  std::vector<const float*> results_of_;  // [choices]
  std::vector<Weights::Mlp> mlps_;
  std::vector<Mlps::Call> calls_;
  Buffer inputs_, results_;  // [visits][hidden]
};

}  // namespace
}  // namespace pd::cpu

namespace pd {

MakeHostProducts cpu_products(const std::string& instruction_set) {
  return [instruction_set](std::span<const Matrix* const> matrices, int threads) {
    const auto all = cpu::supported_kernels();
    const auto named = std::ranges::find_if(
        all, [&](const cpu::Kernels& one) { return one.name == instruction_set; });
    return std::make_unique<cpu::CpuProducts>(named == all.end() ? all.front() : *named, matrices,
                                              threads);
  };
}

}  // namespace pd
