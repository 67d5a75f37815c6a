#include "device/kv_pages.h"

#include <algorithm>
#include <climits>

namespace pd {
namespace {

Range pages_of(Range positions) {
  if (positions.empty()) return {};
  return {positions.begin / kPageTokens, ceil_div(positions.end, kPageTokens)};
}

bool owns_page(const KvPages::Table& table, int index) {
  return index < std::ssize(table) && table[index].use_count() == 1;
}

std::size_t pages_lacking(const KvPages::Table& table, Range pages) {
  std::size_t count = 0;
  for (int index = pages.begin; index < pages.end; ++index) count += !owns_page(table, index);
  return count;
}

// A window's pages come and go, so only its growth is set aside.
std::size_t window_growth(const KvPages::Table& table, int window, const Positions& held) {
  std::ptrdiff_t count = std::ranges::count(table, nullptr) - std::ssize(table);
  for (const Range kept : kept_ranges(window, held)) count += pages_of(kept).size();
  return std::max<std::ptrdiff_t>(count, 0);
}

bool may_overwrite(const Snapshots<KvPages::Block>& states, const Positions& checkpoints) {
  return !states.empty() && states.newest().use_count() == 1 &&
         !checkpoints.contains(states.newest_position());
}

}  // namespace

KvPages::KvPages(KvMemory& memory, Retention retention, std::vector<std::size_t> page_bytes,
                 std::size_t budget)
    : memory_(memory),
      retention_(std::move(retention)),
      page_bytes_(std::move(page_bytes)),
      free_bytes_(budget) {
  if (page_bytes_.size() == 1 && !retention_.is_recurrent()) free_bytes_ -= budget % page_bytes_[0];
}

int KvPages::positions_that_fit(int step_tokens) const {
  const auto fit = [&](std::size_t pages) {
    std::size_t bytes = retention_.state_bytes();
    for (std::size_t group = 0; group < page_bytes_.size(); ++group) {
      const std::size_t window = retention_.groups()[group].window;
      const std::size_t at_once = (window + step_tokens) / kPageTokens + 3;
      bytes += page_bytes_[group] * (window > 0 ? std::min(pages, at_once) : pages);
    }
    return bytes <= free_bytes_;
  };
  return kPageTokens * most_that_fits({0, INT_MAX / kPageTokens}, fit);
}

void KvPages::open(SeqId seq, std::optional<Prefix> from) {
  Sequence& sequence = sequences_[seq] = from ? of(from->seq) : Sequence();
  sequence.tables.resize(page_bytes_.size());
  if (from && from->only_full_attention) {
    sequence.states.clear();
    for (std::size_t group = 0; group < page_bytes_.size(); ++group) {
      if (retention_.groups()[group].window > 0) sequence.tables[group].clear();
    }
  }
  sequence.states.resize(retention_.layers().size());
  if (from) truncate(seq, from->length);
}

void KvPages::truncate(SeqId seq, int length) {
  Sequence& sequence = sequences_.at(seq);
  for (Table& table : sequence.tables) table.resize(ceil_div(length, kPageTokens));
  for (Snapshots<Block>& states : sequence.states) states.truncate(length);
  spares_.erase(seq);
}

void KvPages::close(SeqId seq) {
  sequences_.erase(seq);
  spares_.erase(seq);
}

bool KvPages::reserve(SeqId seq, Range positions, const Positions& checkpoints) {
  if (positions.empty()) return true;
  const Sequence& sequence = of(seq);
  Positions held(checkpoints.begin(), checkpoints.lower_bound(positions.end));
  const std::size_t ahead = std::distance(held.upper_bound(positions.begin), held.end());
  held.insert(positions.end);

  Counts wanted;
  for (std::size_t group = 0; group < page_bytes_.size(); ++group) {
    const Table& table = sequence.tables[group];
    const int window = retention_.groups()[group].window;
    wanted[page_bytes_[group]] += first_kept(window, positions.end) == 0
                                      ? pages_lacking(table, pages_of(positions))
                                      : window_growth(table, window, held);
  }
  for (int layer = 0; layer < std::ssize(sequence.states); ++layer) {
    if (state_bytes(layer) == 0) continue;
    wanted[state_bytes(layer)] += ahead + !may_overwrite(sequence.states[layer], checkpoints);
  }
  return stock(seq, wanted);
}

bool KvPages::reserve(const Item& item, Range layers, const Positions& checkpoints) {
  return stock(item.seq,
               lacking(item.seq, {item.start, item.end()},
                       {0, static_cast<int>(page_bytes_.size())}, layers, checkpoints, item.draft));
}

// All layers get their pages with the first, so that a step in slices cannot run out of them.
bool KvPages::prepare(const Item& item, Range layers, const Positions& checkpoints) {
  return make_writable(item.seq, {item.start, item.end()},
                       {0, static_cast<int>(page_bytes_.size())}, layers, checkpoints, true,
                       item.draft);
}

bool KvPages::prepare(SeqId seq, const KvSlab& slab, const Positions& checkpoints) {
  if (slab.is_blank()) return true;
  const int group = retention_.layers()[slab.layer].group;
  return make_writable(seq, slab.tokens, {group, slab.width > 0 ? group + 1 : group},
                       {slab.layer, slab.layer + 1}, checkpoints, false);
}

void KvPages::give_back(SeqId seq, int length, const Positions& checkpoints) {
  Sequence& sequence = sequences_.at(seq);
  for (Snapshots<Block>& states : sequence.states) states.thin(checkpoints);
  for (std::size_t group = 0; group < page_bytes_.size(); ++group) {
    Table& table = sequence.tables[group];
    const int window = retention_.groups()[group].window;
    const int end = std::min<int>(first_kept(window, length) / kPageTokens, std::ssize(table));
    for (int index = 0; index < end; ++index) {
      if (!table[index]) continue;
      const int first = index * kPageTokens;
      const auto next = checkpoints.upper_bound(first);
      if (next == checkpoints.end() || first_kept(window, *next) > first) table[index].reset();
    }
  }
}

std::size_t KvPages::state_bytes(int layer) const {
  return sizeof(float) * retention_.layers()[layer].state_size;
}

// Brings the sequence's spare blocks up to `wanted`.
bool KvPages::stock(SeqId seq, const Counts& wanted) {
  std::vector<std::pair<std::size_t, Block>> fresh;
  for (const auto& [size, count] : wanted) {
    const std::size_t bytes = size;
    for (std::size_t has = spares_[seq][bytes].size(); has < count; ++has) {
      std::byte* block = bytes <= free_bytes_ ? memory_.allocate(bytes) : nullptr;
      if (!block) return false;
      free_bytes_ -= bytes;
      fresh.emplace_back(bytes, Block(block, [this, bytes](std::byte* unused) {
                           memory_.free(unused, bytes);
                           free_bytes_ += bytes;
                         }));
    }
  }
  // They are taken from the back, and so in the order in which the device gave them.
  for (auto one = fresh.rbegin(); one != fresh.rend(); ++one) {
    spares_[seq][one->first].push_back(std::move(one->second));
  }
  return true;
}

KvPages::Block KvPages::take(SeqId seq, std::size_t bytes) {
  std::vector<Block>& spares = spares_.at(seq).at(bytes);
  Block block = std::move(spares.back());
  spares.pop_back();
  return block;
}

KvPages::Counts KvPages::lacking(SeqId seq, Range positions, Range groups, Range recurrent_layers,
                                 const Positions& checkpoints, int draft) const {
  const Sequence& sequence = of(seq);
  const Range pages = pages_of(positions);
  Counts wanted;
  for (int group = groups.begin; group < groups.end; ++group) {
    if (const std::size_t count = pages_lacking(sequence.tables[group], pages)) {
      wanted[page_bytes_[group]] += count;
    }
  }
  for (int layer = recurrent_layers.begin; layer < recurrent_layers.end; ++layer) {
    if (state_bytes(layer) > 0)
      wanted[state_bytes(layer)] += draft + !may_overwrite(sequence.states[layer], checkpoints);
  }
  return wanted;
}

bool KvPages::make_writable(SeqId seq, Range positions, Range groups, Range recurrent_layers,
                            const Positions& checkpoints, bool keeps_contents, int draft) {
  if (!stock(seq, lacking(seq, positions, groups, recurrent_layers, checkpoints, draft)))
    return false;
  Sequence& sequence = sequences_.at(seq);
  const Range pages = pages_of(positions);
  for (int group = groups.begin; group < groups.end; ++group) {
    Table& table = sequence.tables[group];
    if (pages.end > std::ssize(table)) table.resize(pages.end);
    for (int index = pages.begin; index < pages.end; ++index) {
      if (owns_page(table, index)) continue;
      Block page = take(seq, page_bytes_[group]);
      if (table[index]) memory_.copy(table[index].get(), page.get(), page_bytes_[group]);
      table[index] = std::move(page);
    }
  }
  for (int layer = recurrent_layers.begin; layer < recurrent_layers.end; ++layer) {
    const std::size_t bytes = state_bytes(layer);
    if (bytes == 0) continue;
    Snapshots<Block>& states = sequence.states[layer];
    const bool in_place = may_overwrite(states, checkpoints);
    Block state = in_place ? states.newest() : take(seq, bytes);
    if (!in_place && keeps_contents) {
      states.empty() ? memory_.zero(state.get(), bytes)
                     : memory_.copy(states.newest().get(), state.get(), bytes);
    }
    states.add(positions.end - draft, std::move(state));
    states.thin(checkpoints);
    for (int end = positions.end - draft; end < positions.end;) states.add(++end, take(seq, bytes));
  }
  return true;
}

}  // namespace pd
