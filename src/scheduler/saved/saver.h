#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "scheduler/saved/options.h"
#include "scheduler/saved/piece.h"
#include "scheduler/worker.h"

namespace pd::saved {

// Writes what the folder lacks of finished sequences, on a thread of its own, one piece at a time.
// Only the destructor waits.
class Saver {
 public:
  struct Task {
    SeqId seq = 0;  // open on the worker; the saver closes it
    std::vector<Token> tokens;
    std::string salt;
    Positions ends;  // where later prompts are to go on from; each is resumable
  };

  // `is_busy` says whether requests are using the worker.
  Saver(Options options, Retention retention, Worker& worker, std::function<bool()> is_busy);
  ~Saver();  // Finishes its tasks.

  // If too many wait, the shortest is dropped.
  void add(Task task);
  bool holds_memory() const;
  // Drops every task, and says whether there was one. Later calls to the worker find the memory.
  bool give_up();

 private:
  void serve();
  void save(const Task& task);
  bool write(Folder& folder, SeqId seq, const KeyedPrompt& prompt, Range tokens);
  bool wait_for_turn(std::size_t bytes);

  Options options_;
  Retention retention_;
  Worker& worker_;
  std::function<bool()> is_busy_;
  bool has_warned_ = false;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Task> waiting_;
  std::optional<SeqId> current_;  // until it is closed
  bool is_ending_ = false;

  std::thread thread_;
};

}  // namespace pd::saved
