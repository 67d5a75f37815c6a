#include "scheduler/saved/restorer.h"

#include <fmt/format.h>

#include <algorithm>
#include <system_error>

#include "scheduler/prefix_cache.h"

namespace pd::saved {

void Restorer::start(Task task, const std::function<void(Result)>& done) {
  try {
    background_.run([this, done, work = std::move(task)] {
      Result result;
      try {
        result = restore(work);
      } catch (const std::exception& error) {
        worker_.close(work.seq);
        warn_once(error.what());
      }
      done(result);
    });
  } catch (const std::system_error&) {
    done({});
  }
}

// A piece that fails may already be in some layers, so the sequence starts again without it.
Restorer::Result Restorer::restore(const Task& task) {
  const Folder folder(options_.folder, options_.limit);
  const KeyedPrompt prompt(options_.identity, task.salt, task.tokens);
  std::vector<Match> matches = find_matches(folder, retention_, prompt);
  Result result;
  for (const Match& match : matches) result.shared = std::max(result.shared, match.shared);
  while (true) {
    const auto chain = longest_chain(matches, retention_, {task.from.length, task.most});
    if (chain.empty() || chain.back().used.end - task.from.length < kLeastTokens) return result;
    const int length = chain.back().used.end;
    worker_.open(task.seq, task.from.length > 0 ? std::optional(task.from) : std::nullopt);
    worker_.set_checkpoints(task.seq, task.checkpoints);
    worker_.reserve(task.seq, length);
    const Link* useless = import(folder, prompt, task, chain);
    const ItemResult state = worker_.wait(task.seq, length);
    if (!useless && state.ok()) return {length, result.shared};
    worker_.close(task.seq);
    result.lacks_memory = state.status == ItemResult::Status::kOutOfMemory;
    if (!useless) return result;
    std::erase_if(matches, [stem = useless->name.stem()](const Match& match) {
      return match.name.stem() == stem;
    });
  }
}

// Of states and windows, only what the end of the chain needs is read.
const Link* Restorer::import(const Folder& folder, const KeyedPrompt& prompt, const Task& task,
                             std::span<const Link> chain) {
  const Positions stops = {chain.back().used.end};
  std::size_t queued = 0;
  for (const Link& link : chain) {
    const auto damaged = [&] {
      // One that is gone was only evicted.
      if (folder.remove(link.name.stem())) {
        warn_once(fmt::format("a saved prompt in {} was damaged, so part of it is read again",
                              options_.folder.string()));
      }
      return &link;
    };
    const auto piece = PieceReader::open(folder, retention_, prompt.key(), link.name);
    if (!piece || common_length(piece->tokens(), prompt.tokens()) < link.used.end) return damaged();

    for (int layer = 0; layer < std::ssize(retention_.layers()); ++layer) {
      for (const KvSlab& outline : retention_.outline(layer, link.used, stops)) {
        if (*task.is_cancelled) return nullptr;
        std::optional<KvSlab> slab = outline.is_blank() ? outline : piece->read(outline);
        if (!slab) return damaged();
        // The disk may be faster than the runner.
        queued += slab->bytes();
        if (queued > options_.piece_bytes) {
          if (!worker_.wait(task.seq, 0).ok()) return nullptr;
          queued = slab->bytes();
        }
        worker_.import_kv(task.seq, std::move(*slab), [](Interval) {});
      }
    }
  }
  return nullptr;
}

void Restorer::warn_once(const std::string& line) {
  if (!has_warned_.exchange(true)) options_.warn(line);
}

}  // namespace pd::saved
