#include "backends/cuda/batch_writer.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace pd::cuda {
namespace {

constexpr std::size_t kAlignment = 8;

class Writer {
 public:
  Writer(std::byte* host, std::byte* device) : host_(host), device_(device) {}

  std::size_t size() const { return size_; }

  // Returns where the values will be on the device.
  template <class T>
  T* append(const std::vector<T>& values) {
    const std::size_t at = size_;
    if (!values.empty())
      std::memcpy(host_ + at, static_cast<const void*>(values.data()), values.size() * sizeof(T));
    size_ += round_up(values.size() * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(device_ + at);
  }

 private:
  std::byte* host_;
  std::byte* device_;
  std::size_t size_ = 2 * sizeof(Batch);
};

void add_outputs(const Placed& placed, int vocab, Writer& writer, std::vector<Output>& outputs) {
  const Item& item = *placed.item;
  const Token* seen = nullptr;
  if (item.outputs > 0 && item.sampling.repeat_penalty != 1) {
    std::vector<Token> tokens = item.history;
    tokens.insert(tokens.end(), item.tokens.begin(), item.tokens.end());
    seen = writer.append(tokens);
  }
  const LogitBias* biases = nullptr;
  const std::uint32_t* allowed = nullptr;
  for (int i = 0; i < item.outputs; ++i) {
    const LogitEdits& edits = item.edits_for(i);
    if (i == 0 || !item.draft_edits.empty()) {
      biases = writer.append(edits.biases);
      allowed = writer.append(edits.allowed);
    }
    outputs.push_back(
        {.row = placed.first_row + item.size() - item.outputs + i,
         .sampling = item.sampling,
         .seen = seen,
         .biases = biases,
         .bias_count = static_cast<int>(edits.biases.size()),
         .allowed = edits.allowed.empty() ? nullptr : allowed,
         .keep = i == item.outputs - 1 ? placed.last_sample : nullptr,
         .token = placed.tokens + i,
         .logits = placed.logits ? placed.logits + static_cast<std::size_t>(i) * vocab : nullptr});
  }
}

std::vector<std::byte*> pages_of(const KvPages::Sequence& memory, int positions) {
  const std::size_t groups = memory.tables.size();
  std::vector<std::byte*> pages(ceil_div(positions, kPageTokens) * groups);
  for (std::size_t i = 0; i < pages.size(); ++i)
    pages[i] = memory.tables[i % groups][i / groups].get();
  return pages;
}

// Those that a step leaves after `position` tokens.
std::vector<float*> states_of(const KvPages::Sequence& memory, int position) {
  std::vector<float*> states(memory.states.size());
  for (int layer = 0; layer < std::ssize(states); ++layer) {
    states[layer] = memory.states[layer].has(position) ? memory.state_at(layer, position) : nullptr;
  }
  return states;
}

int longest_of(std::span<const Row> rows) {
  return rows.empty() ? 0 : std::ranges::max(rows, {}, &Row::position).position + 1;
}

}  // namespace

std::size_t batch_bytes(std::span<const Placed> items) {
  std::size_t bytes = 2 * sizeof(Batch);
  for (const Placed& placed : items) {
    const Item& item = *placed.item;
    bytes += item.size() * (sizeof(Row) + sizeof(Tile) + sizeof(Token)) +
             item.outputs * (sizeof(Output) + sizeof(Row)) + item.history.size() * sizeof(Token) +
             (ceil_div(item.end(), kPageTokens) * placed.memory->tables.size() +
              (1 + item.draft) * placed.memory->states.size()) *
                 sizeof(std::byte*) +
             std::span(item.hidden).size_bytes() + kAlignment;
    for (int output = 0; output <= std::ssize(item.draft_edits); ++output) {
      const LogitEdits& edits = item.edits_for(output);
      bytes += std::span(edits.biases).size_bytes() + std::span(edits.allowed).size_bytes() +
               2 * kAlignment;
    }
  }
  return bytes;
}

std::size_t write_batch(std::span<Placed> items, int vocab, std::byte* host, std::byte* device) {
  Writer writer(host, device);
  std::vector<Row> rows;
  std::vector<Tile> tiles;
  std::vector<Tile> runs;
  std::vector<Output> outputs;
  std::vector<float> given;
  const auto is_run = [](const Item& item) { return item.size() == 1 + item.draft; };
  const auto add = [&](Placed& placed) {
    const Item& item = *placed.item;
    std::byte* const* pages = writer.append(pages_of(*placed.memory, item.end()));
    const int first_guess = item.end() - item.draft;
    float* const* states = writer.append(states_of(*placed.memory, first_guess));

    placed.first_row = static_cast<int>(rows.size());
    placed.first_output = static_cast<int>(outputs.size());
    given.insert(given.end(), item.hidden.begin(), item.hidden.end());
    if (item.tokens.empty()) rows.push_back({0, item.start, placed.last_sample, pages, states});
    int position = item.start;
    for (const Token token : item.tokens) {
      if (position >= first_guess) states = writer.append(states_of(*placed.memory, position + 1));
      rows.push_back({token, position++, nullptr, pages, states});
    }
    if (is_run(item)) runs.push_back({placed.first_row, item.size(), item.size()});
    for (int i = 0; !is_run(item) && i < item.size(); i += kTileTokens) {
      tiles.push_back(
          {placed.first_row + i, std::min(kTileTokens, item.size() - i), i == 0 ? item.size() : 0});
    }
    add_outputs(placed, vocab, writer, outputs);
  };
  for (Placed& placed : items) {
    if (is_run(*placed.item)) add(placed);
  }
  const int singles = static_cast<int>(rows.size());
  for (Placed& placed : items) {
    if (!is_run(*placed.item)) add(placed);
  }
  // The longest contexts start first, so that the GPU does not end on them.
  std::ranges::stable_sort(tiles, std::greater(),
                           [&](const Tile& tile) { return rows[tile.row].position; });

  std::vector<Row> output_rows(outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) output_rows[i] = rows[outputs[i].row];
  const int count = static_cast<int>(outputs.size());
  const std::array batches = {
      Batch{static_cast<int>(rows.size()), singles, static_cast<int>(tiles.size()), count,
            writer.append(rows), writer.append(tiles), writer.append(outputs),
            longest_of(std::span(rows).first(singles)),
            longest_of(std::span(rows).subspan(singles)), static_cast<int>(runs.size()),
            runs.empty() ? 1 : std::ranges::max(runs, {}, &Tile::count).count, writer.append(runs),
            writer.append(given)},
      Batch{.row_count = count,
            .single_count = count,
            .rows = writer.append(output_rows),
            .longest_single = longest_of(output_rows)}};
  std::memcpy(host, batches.data(), sizeof(batches));
  return writer.size();
}

}  // namespace pd::cuda
