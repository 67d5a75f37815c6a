#include <algorithm>
#include <cstring>
#include <set>

#include "base/buffer.h"
#include "base/thread_pool.h"
#include "model/gguf/file.h"
#include "model/gguf/gguf.h"

namespace pd::gguf {
namespace {

// Where the rows of a tensor lie. Llama's queries and keys have the two halves of each head
// interleaved, so that RoPE's pairs are neighbours.
struct RowOrder {
  int head = 1;  // the rows of an interleaved head; 1 if they are in order

  int stored_row(int row) const {
    const int within = row % head;
    return row - within + (2 * within < head ? 2 * within : 2 * within - head + 1);
  }
};

// Quantised rows, decoded from where the file has them.
class Blocks : public Quantised {
 public:
  Blocks(const Tensor& tensor, RowOrder order)
      : Quantised(tensor.type->scheme, std::string(tensor.type->name)),
        tensor_(tensor),
        row_bytes_(tensor.type->row_bytes(tensor.shape.back())),
        order_(order) {}

  void decode(int row, CodedRow& out) const override {
    tensor_.type->decode(reinterpret_cast<const std::uint8_t*>(stored(row).data()), out);
  }

  std::span<const std::byte> stored(int row) const override {
    return tensor_.bytes.subspan(order_.stored_row(row) * row_bytes_, row_bytes_);
  }

  void release(Range rows) const override {
    const std::size_t begin = rows.begin - rows.begin % order_.head;
    const std::size_t end = round_up(rows.end, order_.head);
    tensor_.file->release(tensor_.bytes.subspan(begin * row_bytes_, (end - begin) * row_bytes_));
  }

 private:
  const Tensor& tensor_;
  std::size_t row_bytes_;
  RowOrder order_;
};

class Source : public TensorSource {
 public:
  Source(const std::filesystem::path& path, const ModelSpec& spec, int threads, const MapFile& map)
      : parts_(path, map), threads_(threads) {
    const bool interleaved = parts_.first().metadata().text("general.architecture") == "llama";
    list_entries(spec, {interleaved ? spec.head_dim : 1});
    refuse_other_tensors();
    parts_.first().release_header();
  }

  bool has(const std::string& name) const override {
    const auto found = entries_.find(name);
    return found != entries_.end() && parts_.tensors().contains(found->second.stored_name);
  }

  Matrix get(const std::string& name, const std::vector<int>& shape) override {
    const auto found = entries_.find(name);
    if (found == entries_.end()) fail("a GGUF file has no {}; use another model", name);
    const auto& [stored_name, order] = found->second;
    const Tensor& tensor = parts_.require(stored_name, shape);
    const int rows = shape.size() == 1 ? 1 : shape[0];
    if (tensor.type->decode) {
      return Matrix::of(*blocks_.emplace_back(std::make_unique<Blocks>(tensor, order)), rows,
                        shape.back());
    }
    const DType type = tensor.type->scheme.scale_type;
    if (order.head > 1 && !tensor.file->is_stand_in()) {
      return {type, rows, shape.back(), copy_in_order(tensor, order)};
    }
    return {type, rows, shape.back(), tensor.bytes.data(), tensor.file};
  }

  void check_files() const override { parts_.check_files(); }

 private:
  struct Entry {
    std::string stored_name;
    RowOrder order;
  };

  void list_entries(const ModelSpec& spec, RowOrder rotated) {
    entries_["model.embed_tokens.weight"] = {"token_embd.weight"};
    entries_["model.norm.weight"] = {"output_norm.weight"};
    entries_["lm_head.weight"] = {"output.weight"};
    for (int layer = 0; layer < spec.layers; ++layer) {
      const auto add = [&](const char* name, const char* stored_name, RowOrder order = {}) {
        entries_[fmt::format("model.layers.{}.{}", layer, name)] = {
            fmt::format("blk.{}.{}", layer, stored_name), order};
      };
      add("input_layernorm.weight", "attn_norm.weight");
      add("self_attn.q_proj.weight", "attn_q.weight", rotated);
      add("self_attn.k_proj.weight", "attn_k.weight", rotated);
      add("self_attn.v_proj.weight", "attn_v.weight");
      add("self_attn.o_proj.weight", "attn_output.weight");
      add("post_attention_layernorm.weight", "ffn_norm.weight");
      add("mlp.gate_proj.weight", "ffn_gate.weight");
      add("mlp.up_proj.weight", "ffn_up.weight");
      add("mlp.down_proj.weight", "ffn_down.weight");
      if (spec.qkv_bias) {
        add("self_attn.q_proj.bias", "attn_q.bias", rotated);
        add("self_attn.k_proj.bias", "attn_k.bias", rotated);
        add("self_attn.v_proj.bias", "attn_v.bias");
      }
      if (spec.qk_norm) {
        add("self_attn.q_norm.weight", "attn_q_norm.weight");
        add("self_attn.k_norm.weight", "attn_k_norm.weight");
      }
    }
  }

  void refuse_other_tensors() const {
    std::set<std::string_view> used = {"rope_freqs.weight"};
    for (const auto& [name, entry] : entries_) used.insert(entry.stored_name);
    for (const auto& [name, tensor] : parts_.tensors()) {
      if (used.contains(name)) continue;
      check_files();
      parts_.first().metadata().refuse("the tensor " + excerpt(name), "use another model");
    }
  }

  // Devices read plain numbers as one row-major array. A bias is reordered number by number.
  const std::byte* copy_in_order(const Tensor& tensor, RowOrder order) {
    const int rows = tensor.shape[0];
    const std::size_t row_bytes = tensor.bytes.size() / rows;
    std::byte* copy = copies_.emplace_back(tensor.bytes.size()).data();
    constexpr std::size_t kTaskBytes = 2 << 20;  // a huge page
    const int step = static_cast<int>(ceil_div(kTaskBytes, row_bytes));
    const int tasks = ceil_div(rows, step);
    ThreadPool(std::min(threads_, tasks)).run(tasks, [&](int task, int /*thread*/) {
      for (int row = task * step; row < std::min((task + 1) * step, rows); ++row) {
        std::memcpy(copy + row * row_bytes, &tensor.bytes[order.stored_row(row) * row_bytes],
                    row_bytes);
      }
    });
    tensor.file->release(tensor.bytes);
    return copy;
  }

  Parts parts_;
  int threads_;
  std::map<std::string, Entry> entries_;  // by Hugging Face names
  std::vector<std::unique_ptr<Blocks>> blocks_;
  std::vector<Buffer> copies_;
};

}  // namespace

std::unique_ptr<TensorSource> open_tensors(const std::filesystem::path& path, const ModelSpec& spec,
                                           int threads, const MapFile& map) {
  return std::make_unique<Source>(path, spec, threads, map);
}

}  // namespace pd::gguf
