#include "backends/cpu/projector.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace pd::cpu {
namespace {

// Fewer numbers than this are laid out sooner than other threads could help.
constexpr std::size_t kLeastSharedNumbers = 8192;

int centre_of(const Weight& weight) { return cpu::centre_of(weight.matrix.quantised->scheme()); }

// A centre is 0 or a power of two, so each has a bit of its own.
unsigned centre_bit(int centre) { return centre == 0 ? 1 : 2 * centre; }

}  // namespace

std::size_t Projector::Operand::rounded_bytes() const {
  return round_up<std::size_t>(2 * count() / kChunk * sizeof(Int8Chunk), 64);
}

int Projector::add_input(const Input& input) {
  operands_.push_back({input});
  return static_cast<int>(operands_.size()) - 1;
}

void Projector::add(int input, const Weight& weight, Output out) {
  note_needs(operands_[input], weight);
  jobs_.push_back({input, &weight, out});
}

void Projector::add_gated(int input, const Weights::Mlp& mlp, Activation activation, float* out,
                          float* spare) {
  note_needs(operands_[input], mlp.gate);
  note_needs(operands_[input], mlp.up);
  jobs_.push_back({input, &mlp.gate, {out}, &mlp.up, spare, activation});
}

void Projector::run() {
  make_room();
  prepare();
  cut_jobs();
  pool_.run(static_cast<int>(tasks_.size()), [&](int task, int thread) {
    run_task(jobs_[tasks_[task].index], tasks_[task].part, thread);
  });
  clear();
}

void Projector::clear() {
  operands_.clear();
  jobs_.clear();
}

void Projector::project(const Input& input, const Weight& weight, Output out) {
  add(add_input(input), weight, out);
  run();
}

// This is the one place where a batch can change a token's bits. The matrix unit could take every
// count, but a lone answer would then be up to a tenth slower.
Projector::Layout Projector::layout_for(DType type, int tokens) const {
  if (kernels_.matrix && type != DType::kF32 && tokens >= kMatrixStreamTokens) {
    return Layout::kMatrixTiles;
  }
  return tokens > kernels_.stream_tokens ? Layout::kTiles : Layout::kRows;
}

void Projector::note_needs(Operand& operand, const Weight& weight) const {
  operand.cols = weight.matrix.cols;
  if (weight.matrix.quantised) {
    operand.centres |= centre_bit(centre_of(weight));
    return;
  }
  const Layout layout = layout_for(weight.matrix.type, operand.input.tokens);
  operand.any_tiles |= layout == Layout::kTiles;
  operand.any_matrix_tiles |= layout == Layout::kMatrixTiles;
}

void Projector::make_room() {
  std::size_t bytes = 0;
  std::size_t scratch_floats = 0;
  const auto take = [&](std::size_t floats) {
    return std::exchange(bytes, bytes + round_up<std::size_t>(floats * sizeof(float), 64));
  };
  for (Operand& operand : operands_) {
    const int tokens = operand.input.tokens;
    const std::size_t padded = round_up(tokens, kernels_.tile_tokens);
    if (!operand.input.norm.empty()) operand.normed = take(operand.count());
    if (operand.any_matrix_tiles) {
      operand.matrix_tiles = take(padded * round_up(operand.cols, kMatrixStep));
      scratch_floats = std::max(scratch_floats, MatrixKernels::scratch_floats(tokens));
    }
    if (operand.any_tiles) {
      operand.tiles = take(padded * round_up(operand.cols, kProductStep));
      scratch_floats = std::max(scratch_floats, kPanelFloats + kProductRows * padded);
    }
    operand.rounded = bytes;
    bytes += std::popcount(operand.centres) * operand.rounded_bytes();
  }
  // The size changes with the routes, and should not be allocated anew each time that it grows.
  if (bytes > copies_.size()) copies_ = Buffer(bytes + bytes / 4);
  for (Buffer& scratch : scratch_) scratch.fit<float>(scratch_floats);
}

float* Projector::copy_at(std::size_t offset) const {
  return reinterpret_cast<float*>(copies_.data() + offset);
}

const float* Projector::values_of(const Operand& operand) const {
  return operand.input.norm.empty() ? operand.input.values : copy_at(operand.normed);
}

Int8Chunk* Projector::rounded_of(const Operand& operand, int centre) const {
  const int lower = std::popcount(operand.centres & (centre_bit(centre) - 1));
  return reinterpret_cast<Int8Chunk*>(copies_.data() + operand.rounded +
                                      lower * operand.rounded_bytes());
}

void Projector::prepare() {
  tasks_.clear();
  std::size_t numbers = 0;
  for (int index = 0; index < std::ssize(operands_); ++index) {
    const Operand& operand = operands_[index];
    const bool tiled = operand.any_tiles || operand.any_matrix_tiles;
    if (!tiled && operand.centres == 0 && operand.input.norm.empty()) continue;
    const int each = tiled ? kernels_.tile_tokens : 4;  // rounding needs no whole tiles
    for (int token = 0; token < operand.input.tokens; token += each) {
      tasks_.push_back({index, {token, std::min(token + each, operand.input.tokens)}});
    }
    numbers += operand.count();
  }
  if (numbers < kLeastSharedNumbers) {
    for (const Task& task : tasks_) prepare_tokens(operands_[task.index], task.part);
    return;
  }
  pool_.run(static_cast<int>(tasks_.size()), [&](int task, int /*thread*/) {
    prepare_tokens(operands_[tasks_[task].index], tasks_[task].part);
  });
}

void Projector::prepare_tokens(const Operand& operand, Range tokens) const {
  const Input& input = operand.input;
  const float* values = values_of(operand);
  const int cols = operand.cols;
  const std::size_t width = cols;
  for (int token = tokens.begin; token < tokens.end; ++token) {
    if (!input.norm.empty()) {
      const int row = input.picks ? input.picks[token] : token;
      kernels_.rms_norm(input.values + row * width, input.norm.data(), cols, norm_eps_,
                        copy_at(operand.normed) + token * width);
    }
    for (unsigned left = operand.centres; left != 0; left &= left - 1) {
      const int centre = (1 << std::countr_zero(left)) / 2;
      kernels_.round_inputs(values + token * width, cols, centre,
                            {rounded_of(operand, centre), input.tokens, width, token});
    }
  }
  if (operand.any_matrix_tiles) {
    kernels_.matrix->pack(
        values + tokens.begin * width, tokens.size(), cols, MatrixKernels::tile_width(input.tokens),
        copy_at(operand.matrix_tiles) + tokens.begin * round_up<std::size_t>(width, kMatrixStep));
  }
  if (operand.any_tiles) {
    kernels_.pack(
        values + tokens.begin * width, tokens.size(), cols,
        copy_at(operand.tiles) + tokens.begin * round_up<std::size_t>(width, kProductStep));
  }
}

// Cuts the rows of the jobs, one after the other, into tasks that even out among the threads.
void Projector::cut_jobs() {
  int total = 0;
  for (const Job& job : jobs_) total += job.weight->matrix.rows;
  tasks_.clear();
  int left = total;
  for (int index = 0; index < std::ssize(jobs_); ++index) {
    const Operand& operand = operands_[jobs_[index].input];
    const int height = jobs_[index].weight->matrix.rows;
    for (int row = 0; row < height; row = tasks_.back().part.end) {
      tasks_.push_back({index, {row, std::min(row + task_rows(operand, total, left), height)}});
      left -= tasks_.back().part.size();
    }
  }
}

// Tasks that start large and shrink as the rows run out suit a few tokens, since memory gives long
// runs sooner than short ones. They suit the matrix unit too, which loses half its speed while
// another thread shares its core. Its plain weights need many rows to pay for reading the input.
int Projector::task_rows(const Operand& operand, int total, int left) const {
  const int threads = pool_.size();
  const int tokens = operand.input.tokens;
  if (fills_matrix_unit(tokens) && !operand.any_tiles) {
    const int least =
        operand.any_matrix_tiles ? std::min(4 * kMatrixStep, ceil_div(total, threads)) : 1;
    return round_up(std::clamp(left / (2 * threads), least, kMatrixRows), kMatrixStep);
  }
  // Plain weights have few tokens for as long as they stream; panels, up to a quarter of a tile.
  const bool plain = operand.centres == 0;
  const bool few = !operand.any_tiles && (plain || 4 * tokens <= kernels_.tile_tokens);
  const int rows = few ? std::max(ceil_div(2 * left, 3 * threads), total / (32 * threads))
                       : ceil_div(total, round_up(ceil_div(total, kProductRows), threads));
  if (plain) return round_up(rows, operand.any_matrix_tiles ? 16 : 12);  // whole tiles
  const bool streams = tokens == 1 && total >= threads * kStreams * kernels_.lanes;
  const bool pairs = rows > kernels_.lanes;  // of panels, which share their inputs
  return round_up(rows, kernels_.lanes * (streams ? kStreams : pairs ? 2 : 1));
}

void Projector::run_task(const Job& job, Range rows, int thread) const {
  const Operand& operand = operands_[job.input];
  const std::size_t stride = job.weight->matrix.rows;
  const auto apply = [&](const Weight& weight, Output out) {
    multiply(operand, weight, rows, out, thread);
    for (int token = 0; !weight.bias.empty() && token < operand.input.tokens; ++token) {
      kernels_.add_scaled(out.values + token * stride + rows.begin, &weight.bias[rows.begin], 1,
                          rows.size());
    }
  };
  apply(*job.weight, job.out);
  if (!job.up) return;
  apply(*job.up, {job.spare});
  for (int token = 0; token < operand.input.tokens; ++token) {
    const std::size_t at = token * stride + rows.begin;
    kernels_.activate(job.activation, job.out.values + at, job.spare + at, rows.size());
  }
}

void Projector::multiply(const Operand& operand, const Weight& weight, Range rows, Output out,
                         int thread) const {
  const Matrix& matrix = weight.matrix;
  const int tokens = operand.input.tokens;
  const std::size_t stride = matrix.rows;
  auto* scratch = scratch_[thread].as<float>();
  if (matrix.quantised) {
    Buffer own;
    if (!weight.panels) {
      own = Buffer(round_up(rows.size(), kernels_.lanes) * matrix.row_bytes());
      pack_panels(matrix, rows, kernels_.lanes, own.data());
      out.values += rows.begin;
      rows = {0, rows.size()};
    }
    const Int8Product product = {matrix.quantised->scheme(),
                                 matrix.cols,
                                 weight.panels ? weight.panels : own.data(),
                                 panel_bytes(matrix, kernels_.lanes),
                                 rows,
                                 rounded_of(operand, centre_of(weight)),
                                 tokens,
                                 out.values,
                                 stride,
                                 out.accumulate};
    if (fills_matrix_unit(tokens)) return kernels_.matrix->multiply_int8(product);
    return kernels_.multiply_int8(product);
  }
  const auto product_of = [&](const float* input) {
    return Product{matrix, rows, input, tokens, out.values, stride, out.accumulate};
  };
  switch (layout_for(matrix.type, tokens)) {
    case Layout::kRows:
      return kernels_.stream(product_of(values_of(operand)));
    case Layout::kTiles:
      return kernels_.multiply(product_of(copy_at(operand.tiles)), scratch);
    case Layout::kMatrixTiles:
      return (fills_matrix_unit(tokens) ? kernels_.matrix->multiply : kernels_.matrix->stream)(
          product_of(copy_at(operand.matrix_tiles)), scratch);
  }
}

}  // namespace pd::cpu
