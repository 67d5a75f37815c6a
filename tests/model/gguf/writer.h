#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace pd::test {

template <class T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

// Values as a GGUF header has them, each with its type in front.
std::string u32(std::uint32_t value);
std::string f32(float value);
std::string flag(bool value);
std::string text(const std::string& value);
std::string list(const std::vector<std::string>& values);  // of one type, and not empty
std::string texts(const std::vector<std::string>& values);
std::string floats(const std::vector<float>& values);

// A GGUF file that a test may spoil in any way before it takes the bytes.
struct GgufWriter {
  static constexpr std::uint32_t kF32 = 0;
  static constexpr std::uint32_t kQ8 = 8;

  struct Tensor {
    std::vector<std::uint64_t> shape;  // slowest first
    std::uint32_t type = kF32;
    std::string data;
    std::uint64_t shift = 0;  // added to the offset that the header gives
  };

  // Two layers of width 32, with two heads of 16 and one KV head, and 9 tokens.
  static GgufWriter model(const std::string& architecture = "llama", std::uint32_t type = kF32);

  // Every number of a matrix's row r is r. Number i of a vector is i + 1.
  void add(const std::string& name, const std::vector<std::uint64_t>& shape,
           std::uint32_t type = kF32);
  // SentencePiece's <unk>, <s> and </s>, then these as normal tokens.
  void add_pieces(const std::vector<std::pair<std::string, float>>& pieces);

  std::string header() const;
  std::string bytes() const;

  std::uint32_t version = 3;
  std::size_t alignment = 32;
  std::map<std::string, std::string> keys;
  std::map<std::string, Tensor> tensors;
};

// The bytes of two parts, the second of which has only output_norm.weight.
std::array<std::string, 2> split_in_two(GgufWriter first);

}  // namespace pd::test
