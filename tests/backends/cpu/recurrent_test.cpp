// Convolutions and recurrences, which carry a state from step to step.

#include <algorithm>
#include <functional>

#include "backends/cpu/kernel_checks.h"

namespace pd::cpu {
namespace {

// A recurrent kernel's state, and the inputs that its results replace.
template <class Number>
struct Recurring {
  std::vector<Number> state, values;
};

// run(numbers, tokens) must give what is expected, and the same bits however the tokens are cut.
void check_in_steps(const Recurring<float>& start, int tokens, const Recurring<double>& expected,
                    const std::function<void(Recurring<float>&, Range)>& run) {
  Recurring<float> whole = start;
  run(whole, {0, tokens});
  EXPECT_TRUE(close(whole.values, expected.values));
  EXPECT_TRUE(close(whole.state, expected.state));
  for (const int step : {1, 2, 5}) {
    Recurring<float> cut = start;
    for (int at = 0; at < tokens; at += step) run(cut, {at, std::min(at + step, tokens)});
    EXPECT_EQ(cut.values, whole.values) << "steps of " << step;
    EXPECT_EQ(cut.state, whole.state) << "steps of " << step;
  }
}

Recurring<double> widened(const Recurring<float>& numbers) {
  return {{numbers.state.begin(), numbers.state.end()},
          {numbers.values.begin(), numbers.values.end()}};
}

// The channels past `size` must stay as they were.
void check_convolution(const Kernels& kernels, int taps, int size, bool gated) {
  SCOPED_TRACE(testing::Message() << taps << " taps, " << size << " channels, gated " << gated);
  constexpr int kTokens = 11;
  const ConvSpec spec = {size + 3, taps};
  const std::size_t stride = size + 1;
  const std::vector<float> weights = random_numbers(14, taps * spec.channels);
  const std::vector<float> bias = random_numbers(15, size);
  const std::vector<float> factors = random_numbers(16, kTokens * stride);
  const std::vector<float> gates = random_numbers(17, kTokens * stride);
  const Recurring<float> start = {random_numbers(18, spec.state_size()),
                                  random_numbers(19, kTokens * stride)};
  Recurring<double> expected = widened(start);
  for (int channel = 0; channel < size; ++channel) {
    std::vector<double> inputs(taps - 1);
    for (int j = 0; j < taps - 1; ++j) inputs[j] = start.state[j * spec.channels + channel];
    for (int token = 0; token < kTokens; ++token) {
      const std::size_t at = token * stride + channel;
      inputs.push_back(start.values[at] * (gated ? factors[at] : 1));
      double sum = bias[channel];
      for (int j = 0; j < taps; ++j)
        sum += weights[j * spec.channels + channel] * inputs[token + j];
      expected.values[at] = sum * (gated ? gates[at] : sigmoid(sum));
    }
    for (int j = 0; j < taps - 1; ++j)
      expected.state[j * spec.channels + channel] = inputs[kTokens + j];
  }
  check_in_steps(start, kTokens, expected, [&](Recurring<float>& numbers, Range tokens) {
    const std::size_t at = tokens.begin * stride;
    kernels.convolve({spec, size, weights.data(), bias.data(), numbers.state.data(), tokens.size(),
                      stride, &numbers.values[at], gated ? &factors[at] : nullptr,
                      gated ? &gates[at] : nullptr});
  });
}

TEST_P(CpuKernels, ConvolutionTakesAnySizeInAnySteps) {
  for (const int taps : {2, 3, 4, ConvSpec::kMaxTaps}) {
    for (const int size : {1, 16, 37}) {
      for (const bool gated : {false, true}) check_convolution(GetParam(), taps, size, gated);
    }
  }
}

void check_recurrence(const Kernels& kernels, bool delta, int key_dim, int value_dim) {
  SCOPED_TRACE(testing::Message() << key_dim << " by " << value_dim << ", delta " << delta);
  constexpr int kTokens = 9;
  const std::size_t key_stride = key_dim + 2;
  const std::size_t value_stride = value_dim + 1;
  const float skip = delta ? 0 : 0.7F;
  const std::vector<float> queries = random_numbers(20, kTokens * key_stride);
  std::vector<float> keys = random_numbers(21, queries.size());
  for (float& key : keys) key /= std::sqrt(static_cast<float>(key_dim));
  std::vector<float> decays = random_numbers(22, kTokens);
  for (float& decay : decays) decay = 0.75F + decay / 4;
  decays[kTokens / 2] = 0;
  const std::vector<float> strengths = random_numbers(23, kTokens);
  const Recurring<float> start = {random_numbers(24, key_dim * value_dim + 1),
                                  random_numbers(25, kTokens * value_stride)};
  Recurring<double> expected = widened(start);
  for (int token = 0; token < kTokens; ++token) {
    const float* key = &keys[token * key_stride];
    for (int col = 0; col < value_dim; ++col) {
      double* column = &expected.state[col];
      double& value = expected.values[token * value_stride + col];
      double news = value;
      for (int i = 0; i < key_dim; ++i) {
        column[i * value_dim] *= decays[token];
        if (delta) news -= key[i] * column[i * value_dim];
      }
      value *= skip;
      for (int i = 0; i < key_dim; ++i) {
        column[i * value_dim] += key[i] * strengths[token] * news;
        value += queries[token * key_stride + i] * column[i * value_dim];
      }
    }
  }
  check_in_steps(start, kTokens, expected, [&](Recurring<float>& numbers, Range tokens) {
    const int at = tokens.begin;
    kernels.recur({delta, skip, key_dim, value_dim, numbers.state.data(), tokens.size(),
                   &decays[at], &strengths[at], &queries[at * key_stride], &keys[at * key_stride],
                   key_stride, &numbers.values[at * value_stride], value_stride});
  });
}

TEST_P(CpuKernels, RecurrenceTakesAnySizeInAnySteps) {
  for (const int key_dim : {1, 18, LinearAttentionSpec::kMaxDim}) {
    for (const int value_dim : {1, 22, 64, 83}) {
      for (const bool delta : {false, true})
        check_recurrence(GetParam(), delta, key_dim, value_dim);
    }
  }
}

}  // namespace
}  // namespace pd::cpu
