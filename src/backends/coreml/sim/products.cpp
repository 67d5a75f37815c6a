// conv and matmul.

#include <array>
#include <numeric>

#include "backends/coreml/sim/ops.h"
#include "base/error.h"

namespace pd::coreml::sim {
namespace {

constexpr std::size_t kBlockRows = 4 * kTileRows;

// out[rows][columns] = left[rows][depth] * right[depth][columns]
struct Product {
  std::size_t rows = 0;
  std::size_t depth = 0;
  std::size_t columns = 0;
  bool right_transposed = false;

  // read_left(row, out) gives one row of the left factor.
  template <class ReadLeft>
  void run(Machine& machine, const ReadLeft& read_left, const float* right, float* out) const {
    const std::size_t packed = round_up<std::size_t>(columns, kPanelColumns) * depth;
    auto* panels = machine.scratch.fit<float>(packed + machine.pool.size() * kBlockRows * depth);
    machine.split(ceil_div<std::size_t>(columns, kPanelColumns), depth * kPanelColumns,
                  [&](std::size_t begin, std::size_t end, int /*thread*/) {
                    for (std::size_t i = begin; i < end; ++i)
                      pack(right, i * kPanelColumns, panels);
                  });
    machine.pool.run(static_cast<int>(ceil_div(rows, kBlockRows)), [&](int task, int thread) {
      float* block = panels + packed + thread * kBlockRows * depth;
      const std::size_t first = task * kBlockRows;
      const std::size_t count = std::min(kBlockRows, rows - first);
      for (std::size_t i = 0; i < count; ++i) read_left(first + i, block + i * depth);
      std::fill(block + count * depth, block + round_up<std::size_t>(count, kTileRows) * depth,
                0.0F);
      multiply(machine.kernels, block, count, panels, out + first * columns);
    });
  }

  // Copies the panel of the right factor that starts at `column`, padded with zeros.
  void pack(const float* right, std::size_t column, float* panels) const {
    const std::size_t width = std::min<std::size_t>(kPanelColumns, columns - column);
    for (std::size_t k = 0; k < depth; ++k) {
      float* line = panels + column * depth + k * kPanelColumns;
      if (right_transposed) {
        for (std::size_t j = 0; j < width; ++j) line[j] = right[(column + j) * depth + k];
      } else {
        std::copy_n(right + k * columns + column, width, line);
      }
      std::fill(line + width, line + kPanelColumns, 0.0F);
    }
  }

  void multiply(const Kernels& kernels, const float* block, std::size_t count, const float* panels,
                float* out) const {
    std::array<float, kTileRows * kPanelColumns> tile;
    for (std::size_t column = 0; column < columns; column += kPanelColumns) {
      const std::size_t width = std::min<std::size_t>(kPanelColumns, columns - column);
      for (std::size_t row = 0; row < count; row += kTileRows) {
        kernels.multiply(block + row * depth, panels + column * depth, depth, tile.data());
        for (std::size_t i = 0; i < kTileRows && row + i < count; ++i) {
          std::copy_n(&tile[i * kPanelColumns], width, out + (row + i) * columns + column);
        }
      }
    }
  }
};

// Each channel has taps of its own, along the last axis.
void convolve_channels(const std::vector<float>& weights, const Shape& x, const float* in,
                       float* out) {
  const std::size_t taps = weights.size() / x[1];
  const std::size_t columns = x[3] - taps + 1;
  for (std::size_t channel = 0; channel < x[1]; ++channel, in += x[3]) {
    const float* own = &weights[channel * taps];
    for (std::size_t i = 0; i < columns; ++i)
      *out++ = std::inner_product(own, own + taps, in + i, 0.F);
  }
}

}  // namespace

Kernel conv(Parameters& parameters) {
  const Shape x = parameters.tensor("x");
  const Constant weight = parameters.constant("weight");
  const std::vector<int> ones = {1, 1};
  if (parameters.integers("strides") != ones || parameters.integers("dilations") != ones ||
      parameters.integers("pad") != std::vector{0, 0, 0, 0} ||
      parameters.text("pad_type") != "valid") {
    fail("strides, dilations and padding are not simulated");
  }
  const Shape& w = weight.shape();
  const int groups = parameters.integer("groups");
  const bool by_channel = groups != 1;
  if (x.size() != 4 || w.size() != 4 || x[0] != 1 ||
      (by_channel ? groups != x[1] || x[2] != 1 || w != Shape{x[1], 1, 1, std::min(w[3], x[3])}
                  : w != Shape{w[0], x[1], 1, 1})) {
    fail("a weight of shape {} in {} groups is not simulated on {}", to_string(w), groups,
         to_string(x));
  }
  std::vector<float> bias;
  if (parameters.has("bias")) {
    const Constant given = parameters.constant("bias");
    if (given.shape() != Shape{w[0]})
      fail("a bias of shape {} does not fit", to_string(given.shape()));
    bias = given.read_all();
  }
  const Shape shape = {1, w[0], x[2], x[3] - w[3] + 1};
  const Product product = {count_before(w, 1), count_after(w, 0), count_after(shape, 1)};
  const auto run = [=](Machine& machine, Operands in, float* out) {
    const auto read = [&](std::size_t row, float* to) {
      weight.read_row(machine.kernels, row, to);
    };
    by_channel ? convolve_channels(weight.read_all(), x, in[0], out)
               : product.run(machine, read, in[0], out);
    for (std::size_t row = 0; row < bias.size(); ++row) {
      float* line = out + row * product.columns;
      machine.kernels.add({line}, {&bias[row], true}, line, product.columns);
    }
  };
  return {.shape = shape, .run = run, .limit = kProductLimit};
}

Kernel matmul(Parameters& parameters) {
  const Shape x = parameters.tensor("x");
  const Shape y = parameters.tensor("y");
  const bool transpose_x = parameters.flag("transpose_x");
  const bool transpose_y = parameters.flag("transpose_y");
  if (x.size() < 2 || y.size() < 2 ||
      x.end()[transpose_x ? -2 : -1] != y.end()[transpose_y ? -1 : -2]) {
    fail("shapes {} and {} cannot be multiplied", to_string(x), to_string(y));
  }
  const Shape x_batch(x.begin(), x.end() - 2);
  const Shape y_batch(y.begin(), y.end() - 2);
  const Shape batch = broadcast(x_batch, y_batch);
  const std::size_t rows = x.end()[transpose_x ? -1 : -2];
  const std::size_t depth = x.end()[transpose_x ? -2 : -1];
  const std::size_t columns = y.end()[transpose_y ? -2 : -1];
  Shape shape = batch;
  shape.push_back(static_cast<int>(rows));
  shape.push_back(static_cast<int>(columns));
  const auto run = [=](Machine& machine, Operands in, float* out) {
    for (std::size_t i = 0; i < count_of(batch); ++i) {
      const float* left = in[0] + broadcast_source(x_batch, batch, i) * rows * depth;
      const float* right = in[1] + broadcast_source(y_batch, batch, i) * depth * columns;
      const auto read = [&](std::size_t row, float* to) {
        if (transpose_x) {
          for (std::size_t k = 0; k < depth; ++k) to[k] = left[k * rows + row];
        } else {
          std::copy_n(left + row * depth, depth, to);
        }
      };
      Product{rows, depth, columns, transpose_y}.run(machine, read, right,
                                                     out + i * rows * columns);
    }
  };
  return {.shape = shape, .run = run, .limit = kProductLimit};
}

}  // namespace pd::coreml::sim
