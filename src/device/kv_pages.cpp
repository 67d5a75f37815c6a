#include "device/kv_pages.h"

namespace pd {

void KvPages::open(SeqId seq, std::optional<Prefix> from) {
  tables_[seq] = from ? table(from->seq) : Table();
  if (from) truncate(seq, from->length);
}

bool KvPages::make_writable(SeqId seq, Range positions) {
  if (positions.empty()) return true;
  Table& table = tables_.at(seq);
  std::map<std::size_t, std::shared_ptr<std::byte>> fresh;
  const std::size_t end = ceil_div(positions.end, kPageTokens);
  for (std::size_t index = positions.begin / kPageTokens; index < end; ++index) {
    if (index < table.size() && table[index].use_count() == 1) continue;
    std::byte* page = free_pages_ > 0 ? memory_.allocate() : nullptr;
    if (!page) return false;
    --free_pages_;
    fresh[index].reset(page, [this](std::byte* unused) {
      memory_.free(unused);
      ++free_pages_;
    });
  }
  if (end > table.size()) table.resize(end);
  for (auto& [index, page] : fresh) {
    if (table[index]) memory_.copy(table[index].get(), page.get());
    table[index] = std::move(page);
  }
  return true;
}

void KvPages::truncate(SeqId seq, int length) {
  tables_.at(seq).resize(ceil_div(length, kPageTokens));
}

}  // namespace pd
