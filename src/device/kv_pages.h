#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "device/runner.h"

namespace pd {

// Positions in one page. A page holds them for every layer, in the device's own layout.
inline constexpr int kPageTokens = 64;

// A device's memory, as KvPages needs it.
class PageMemory {
 public:
  virtual ~PageMemory() = default;
  virtual std::size_t page_bytes() const = 0;
  virtual std::byte* allocate() = 0;  // null if the device has no more
  virtual void free(std::byte* page) = 0;
  virtual void copy(const std::byte* from, std::byte* to) = 0;
};

// The block tables of a runner's sequences. Pages are reference-counted: a sequence shares those
// of its prefix, and gets a copy of one only when it is about to write there.
class KvPages {
 public:
  // `memory` must outlive this.
  KvPages(PageMemory& memory, std::size_t max_pages) : memory_(memory), free_pages_(max_pages) {}
  KvPages(const KvPages&) = delete;
  KvPages& operator=(const KvPages&) = delete;

  using Table = std::vector<std::shared_ptr<std::byte>>;

  std::size_t free_pages() const { return free_pages_; }
  const Table& table(SeqId seq) const { return tables_.at(seq); }

  void open(SeqId seq, std::optional<Prefix> from);
  // Gives the sequence pages of its own for `positions`, or returns false and changes nothing.
  bool make_writable(SeqId seq, Range positions);
  void truncate(SeqId seq, int length);
  void close(SeqId seq) { tables_.erase(seq); }

 private:
  PageMemory& memory_;
  std::size_t free_pages_;
  std::map<SeqId, Table> tables_;
};

}  // namespace pd
