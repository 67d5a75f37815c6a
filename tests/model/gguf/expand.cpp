// Writes the embedding of a GGUF file to standard output, as raw f32.

#include <cstdio>

#include "base/error.h"
#include "model/gguf/gguf.h"

int main(int argc, char** argv) try {
  if (argc != 2) pd::fail("usage: gguf_expand FILE");
  const pd::ModelSpec spec = pd::gguf::read_config(argv[1]).spec;
  const auto source = pd::gguf::open_tensors(argv[1], spec);
  const pd::Matrix matrix = source->get("token_embd.weight", {spec.vocab, spec.hidden});
  std::vector<float> weights(matrix.cols);
  for (int row = 0; row < matrix.rows; ++row) {
    matrix.read_row(row, weights.data());
    std::fwrite(weights.data(), sizeof(float), weights.size(), stdout);
  }
  return 0;
} catch (const pd::Error& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
