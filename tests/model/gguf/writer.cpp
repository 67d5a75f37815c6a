#include "model/gguf/writer.h"

#include "base/types.h"

namespace pd::test {
namespace {

std::string sized(const std::string& value) { return raw<std::uint64_t>(value.size()) + value; }

std::string padded(std::string bytes, std::size_t alignment) {
  bytes.resize(round_up(bytes.size(), alignment));
  return bytes;
}

template <class T, class Write>
std::string list_of(const std::vector<T>& values, Write write) {
  std::vector<std::string> written;
  written.reserve(values.size());
  for (const T& value : values) written.push_back(write(value));
  return list(written);
}

}  // namespace

std::string u32(std::uint32_t value) { return raw(4) + raw(value); }
std::string f32(float value) { return raw(6) + raw(value); }
std::string flag(bool value) { return raw(7) + raw(value); }
std::string text(const std::string& value) { return raw(8) + sized(value); }
std::string texts(const std::vector<std::string>& values) { return list_of(values, text); }
std::string floats(const std::vector<float>& values) { return list_of(values, f32); }

std::string list(const std::vector<std::string>& values) {
  std::string bytes = raw(9) + values[0].substr(0, 4) + raw<std::uint64_t>(values.size());
  for (const std::string& value : values) bytes += value.substr(4);
  return bytes;
}

GgufWriter GgufWriter::model(const std::string& architecture, std::uint32_t type) {
  GgufWriter file;
  file.keys = {{"general.architecture", text(architecture)},
               {architecture + ".attention.head_count", u32(2)},
               {architecture + ".attention.head_count_kv", u32(1)},
               {architecture + ".attention.key_length", u32(16)},
               {architecture + ".attention.layer_norm_rms_epsilon", f32(1e-5F)},
               {architecture + ".block_count", u32(2)},
               {architecture + ".context_length", u32(64)},
               {architecture + ".embedding_length", u32(32)},
               {architecture + ".feed_forward_length", u32(32)}};
  file.add("token_embd.weight", {9, 32}, type);
  file.add("output_norm.weight", {32});
  for (const std::string layer : {"blk.0.", "blk.1."}) {
    for (const char* name : {"attn_norm", "ffn_norm"}) file.add(layer + name + ".weight", {32});
    for (const char* name : {"attn_k", "attn_v"})
      file.add(layer + name + ".weight", {16, 32}, type);
    for (const char* name : {"attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"}) {
      file.add(layer + name + ".weight", {32, 32}, type);
    }
  }
  return file;
}

void GgufWriter::add(const std::string& name, const std::vector<std::uint64_t>& shape,
                     std::uint32_t type) {
  constexpr std::uint16_t kOne = 0x3C00;
  std::string data;
  for (int row = 0; row < shape[0]; ++row) {
    if (shape.size() == 1) data += raw(static_cast<float>(row + 1));
    for (int col = 0; shape.size() == 2 && col < shape[1]; ++col) {
      if (type == kQ8 && col % 32 == 0) data += raw(kOne);
      data += type == kQ8 ? raw(static_cast<std::int8_t>(row)) : raw(static_cast<float>(row));
    }
  }
  tensors[name] = {shape, type, data};
}

void GgufWriter::add_pieces(const std::vector<std::pair<std::string, float>>& pieces) {
  std::vector<std::string> tokens = {"<unk>", "<s>", "</s>"};
  std::vector<float> scores = {0, 0, 0};
  std::vector<std::string> types = {u32(2), u32(3), u32(3)};
  for (const auto& [token, score] : pieces) {
    tokens.push_back(token);
    scores.push_back(score);
    types.push_back(u32(1));
  }
  keys["tokenizer.ggml.model"] = text("llama");
  keys["tokenizer.ggml.tokens"] = texts(tokens);
  keys["tokenizer.ggml.scores"] = floats(scores);
  keys["tokenizer.ggml.token_type"] = list(types);
}

std::string GgufWriter::header() const {
  std::string bytes =
      "GGUF" + raw(version) + raw<std::uint64_t>(tensors.size()) + raw<std::uint64_t>(keys.size());
  for (const auto& [key, value] : keys) bytes += sized(key) + value;
  std::uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    bytes += sized(name) + raw<std::uint32_t>(tensor.shape.size());
    for (std::size_t axis = tensor.shape.size(); axis-- > 0;) bytes += raw(tensor.shape[axis]);
    bytes += raw(tensor.type) + raw(offset + tensor.shift);
    offset += round_up(tensor.data.size(), alignment);
  }
  return bytes;
}

std::string GgufWriter::bytes() const {
  std::string bytes = header();
  for (const auto& [name, tensor] : tensors) bytes = padded(bytes, alignment) + tensor.data;
  return bytes;
}

std::array<std::string, 2> split_in_two(GgufWriter first) {
  GgufWriter second;
  second.tensors.insert(first.tensors.extract("output_norm.weight"));
  first.keys["split.count"] = second.keys["split.count"] = u32(2);
  first.keys["split.no"] = u32(0);
  second.keys["split.no"] = u32(1);
  return {first.bytes(), second.bytes()};
}

}  // namespace pd::test
