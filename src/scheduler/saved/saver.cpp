#include "scheduler/saved/saver.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "scheduler/saved/chain.h"

namespace pd::saved {
namespace {

constexpr std::size_t kMostWaiting = 8;
// With states or windows a piece runs from one checkpoint to the next, however far that is. One of
// more than so many times Options::piece_bytes is exported again for each group of layers.
constexpr std::size_t kMostHeld = 16;
// An export holds up the runner. At 1 GB/s, this leaves requests nine tenths of its time.
constexpr std::chrono::nanoseconds kPatiencePerByte(10);

}  // namespace

Saver::Saver(Options options, Retention retention, Worker& worker, std::function<bool()> is_busy)
    : options_(std::move(options)),
      retention_(std::move(retention)),
      worker_(worker),
      is_busy_(std::move(is_busy)),
      thread_([this] { serve(); }) {}

Saver::~Saver() {
  {
    const std::lock_guard lock(mutex_);
    is_ending_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void Saver::add(Task task) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back(std::move(task));
  if (waiting_.size() > kMostWaiting) {
    const auto shortest =
        std::ranges::min_element(waiting_, {}, [](const Task& one) { return one.tokens.size(); });
    worker_.close(shortest->seq);
    waiting_.erase(shortest);
  }
  changed_.notify_one();
}

bool Saver::holds_memory() const {
  const std::lock_guard lock(mutex_);
  return current_ || !waiting_.empty();
}

bool Saver::give_up() {
  const std::lock_guard lock(mutex_);
  const bool had_any = current_ || !waiting_.empty();
  for (const Task& task : std::exchange(waiting_, {})) worker_.close(task.seq);
  if (current_) worker_.close(*std::exchange(current_, std::nullopt));
  return had_any;
}

void Saver::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return is_ending_ || !waiting_.empty(); });
    if (waiting_.empty()) return;
    const Task task = std::move(waiting_.front());
    waiting_.pop_front();
    current_ = task.seq;
    lock.unlock();
    try {
      save(task);
    } catch (const std::exception& error) {
      if (!std::exchange(has_warned_, true)) options_.warn(error.what());
    }
    lock.lock();
    if (current_) worker_.close(*std::exchange(current_, std::nullopt));
  }
}

void Saver::save(const Task& task) {
  Folder folder(options_.folder, options_.limit);
  const KeyedPrompt prompt(options_.identity, task.salt, task.tokens);
  std::vector<Match> matches = find_matches(folder, retention_, prompt);
  // A piece is never older than those that follow it, so a prompt is evicted from its end.
  const auto keep_up_to = [&](int end) {
    const std::vector<Link> chain = longest_chain(matches, retention_, {0, end});
    for (const Link& link : chain) folder.keep(link.name.stem());
    return chain.empty() ? 0 : chain.back().used.end;
  };
  int saved_up_to = 0;
  for (const int end : task.ends) saved_up_to = std::max(saved_up_to, keep_up_to(end));

  // A small folder should still hold the start of a long prompt.
  const std::size_t piece_bytes = std::min(options_.piece_bytes, options_.limit / 8);
  const std::size_t page_bytes = std::max<std::size_t>(retention_.slab_bytes({kPageTokens}), 1);
  const int stride =
      kPageTokens * static_cast<int>(std::max<std::size_t>(piece_bytes / page_bytes, 1));
  for (const int end : task.ends) {
    if (end < saved_up_to) continue;  // it would repeat part of a piece
    for (int at = keep_up_to(end); end - at >= kLeastTokens; at = keep_up_to(end)) {
      const bool is_cut = retention_.keeps_all(end) && end - at >= stride + kLeastTokens;
      const Range piece = {at, is_cut ? at + stride : end};
      if (!write(folder, task.seq, prompt, piece)) return;
      matches.push_back({prompt.name_of(piece), piece.end});
    }
  }
  folder.trim();  // the limit may be lower than it was
}

// Returns false if the task has been given up.
bool Saver::write(Folder& folder, SeqId seq, const KeyedPrompt& prompt, Range tokens) {
  PieceWriter writer(folder, retention_, prompt, tokens);
  for (int first_layer = 0; !writer.is_whole();) {
    if (!wait_for_turn(retention_.slab_bytes({tokens.end}, tokens.begin))) return false;
    std::vector<KvSlab> slabs;
    std::size_t held = 0;
    worker_.export_kv(seq, tokens, [&](KvSlab slab) {
      if (slab.is_blank() || slab.layer < first_layer || held >= kMostHeld * options_.piece_bytes)
        return;
      held += slab.bytes();
      slabs.push_back(std::move(slab));
    });
    if (const ItemResult result = worker_.wait(seq, tokens.end); !result.ok()) {
      if (!wait_for_turn(0)) return false;
      fail("cannot save a prompt: {}", result.error);
    }
    writer.add(slabs);
    first_layer = slabs.back().layer + 1;
  }
  writer.finish();
  return true;
}

// Returns false if the task has been given up.
bool Saver::wait_for_turn(std::size_t bytes) {
  const auto deadline = Clock::now() + kPatiencePerByte * static_cast<std::int64_t>(bytes);
  std::unique_lock lock(mutex_);
  while (current_ && !is_ending_ && is_busy_() && Clock::now() < deadline) {
    changed_.wait_for(lock, std::chrono::milliseconds(5));
  }
  return current_.has_value();
}

}  // namespace pd::saved
