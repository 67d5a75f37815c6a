// Writes a weight of a safetensors folder to standard output, as raw f32.

#include <cstdio>

#include "base/error.h"
#include "model/safetensors.h"

int main(int argc, char** argv) try {
  if (argc < 5) pd::fail("usage: safetensors_expand FOLDER NAME [EXPERTS] ROWS COLS");
  std::vector<int> shape;
  for (int i = 3; i < argc; ++i) shape.push_back(std::stoi(argv[i]));
  const auto source = pd::open_safetensors(argv[1]);
  const pd::Matrix matrix = source->get(argv[2], shape);
  std::vector<float> weights(matrix.cols);
  for (int row = 0; row < matrix.rows; ++row) {
    matrix.read_row(row, weights.data());
    std::fwrite(weights.data(), sizeof(float), weights.size(), stdout);
  }
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
