#pragma once

#include <atomic>
#include <memory>

#include "scheduler/background.h"
#include "scheduler/saved/chain.h"
#include "scheduler/saved/options.h"
#include "scheduler/worker.h"

namespace pd::saved {

// Reads the longest saved start of a prompt into a sequence. Each task has a thread of its own.
class Restorer {
 public:
  struct Task {
    SeqId seq = 0;  // to open
    Prefix from;    // what the worker has already
    Positions checkpoints;
    std::vector<Token> tokens;
    std::string salt;
    int most = 0;  // positions
    std::shared_ptr<const std::atomic<bool>> is_cancelled;
  };
  struct Result {
    int length = 0;  // that the sequence can go on from; if 0, it is not open
    int shared = 0;  // where the tokens part from the nearest that were saved
    bool lacks_memory = false;
  };

  Restorer(Options options, Retention retention, Worker& worker)
      : options_(std::move(options)), retention_(std::move(retention)), worker_(worker) {}

  // Returns at once. `done` is called once, on any thread, whatever goes wrong.
  void start(Task task, const std::function<void(Result)>& done);

 private:
  Result restore(const Task& task);
  // Returns the piece that was of no use, if that is why it stopped.
  const Link* import(const Folder& folder, const KeyedPrompt& prompt, const Task& task,
                     std::span<const Link> chain);
  void warn_once(const std::string& line);

  Options options_;
  Retention retention_;
  Worker& worker_;
  std::atomic<bool> has_warned_ = false;
  Background background_;  // last, since it waits for the tasks
};

}  // namespace pd::saved
