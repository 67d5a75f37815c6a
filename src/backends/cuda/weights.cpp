#include "backends/cuda/weights.h"

namespace pd::cuda {
namespace {

// Puts `from`'s rows at `first_row`, `first_row + step`, and so on.
void copy_rows(Matrix from, const DeviceMatrix& to, int first_row, int step) {
  Buffer converted;
  if (from.type != to.type) {
    const std::size_t count = static_cast<std::size_t>(from.rows) * from.cols;
    converted = Buffer(count * size_of(to.type));
    convert(from.data, from.type, converted.data(), to.type, count);
    from = {to.type, from.rows, from.cols, converted.data()};
  }
  const std::size_t pitch = to.cols * size_of(to.type);
  auto* first = static_cast<std::byte*>(const_cast<void*>(to.data)) + first_row * pitch;
  check(cudaMemcpy2DAsync(first, step * pitch, from.data, from.row_bytes(), from.row_bytes(),
                          from.rows, cudaMemcpyHostToDevice, cudaStreamPerThread));
  check(cudaStreamSynchronize(cudaStreamPerThread));
}

}  // namespace

DeviceWeights::DeviceWeights(const Model& model) : type_(model.type()) {
  embedding = stack({model.embedding});
  head = model.spec.tied_embeddings ? embedding : stack({model.head});
  final_norm = upload(model.final_norm);
  frequencies = upload(model.spec.rope.frequencies);
  for (const LayerWeights& w : model.layers) {
    std::vector<float> bias = w.q_bias;
    bias.insert(bias.end(), w.k_bias.begin(), w.k_bias.end());
    bias.insert(bias.end(), w.v_bias.begin(), w.v_bias.end());
    layers.push_back({.attention_norm = upload(w.attention_norm),
                      .qkv = stack({w.q, w.k, w.v}),
                      .bias = upload(bias),
                      .q_norm = upload(w.q_norm),
                      .k_norm = upload(w.k_norm),
                      .out = stack({w.out}),
                      .mlp_norm = upload(w.mlp_norm),
                      .gate_up = interleave(w.gate, w.up),
                      .down = stack({w.down})});
  }
}

// The driver rounds every allocation up to 2 MiB, so small tensors share blocks.
std::byte* DeviceWeights::allocate(std::size_t bytes) {
  constexpr std::size_t kBlock = std::size_t{2} << 20;
  bytes = round_up<std::size_t>(bytes, 256);
  if (bytes > unused_.size()) {
    const std::size_t size = round_up(bytes, kBlock);
    unused_ = {memory_.emplace_back(device_zeros(size)).get(), size};
  }
  std::byte* memory = unused_.data();
  unused_ = unused_.subspan(bytes);
  return memory;
}

DeviceMatrix DeviceWeights::allocate_matrix(int rows, int cols) {
  DeviceMatrix matrix = {nullptr, type_, round_up(rows, kPad), round_up(cols, kPad)};
  matrix.data = allocate(size_of(type_) * matrix.rows * matrix.cols);
  return matrix;
}

const float* DeviceWeights::upload(std::span<const float> values) {
  if (values.empty()) return nullptr;
  const int size = static_cast<int>(values.size());
  const DeviceMatrix row = {allocate(values.size_bytes()), DType::kF32, 1, size};
  copy_rows({DType::kF32, 1, size, std::as_bytes(values).data()}, row, 0, 1);
  return static_cast<const float*>(row.data);
}

DeviceMatrix DeviceWeights::stack(std::initializer_list<Matrix> parts) {
  int rows = 0;
  for (const Matrix& part : parts) rows += part.rows;
  const DeviceMatrix matrix = allocate_matrix(rows, parts.begin()->cols);
  int row = 0;
  for (const Matrix& part : parts) {
    copy_rows(part, matrix, row, 1);
    row += part.rows;
  }
  return matrix;
}

DeviceMatrix DeviceWeights::interleave(const Matrix& even, const Matrix& odd) {
  const DeviceMatrix matrix = allocate_matrix(2 * round_up(even.rows, kPad), even.cols);
  copy_rows(even, matrix, 0, 2);
  copy_rows(odd, matrix, 1, 2);
  return matrix;
}

}  // namespace pd::cuda
