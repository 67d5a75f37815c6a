#include "backends/mlx/module/mlx_thread.h"

#include <algorithm>
#include <thread>

namespace pd::mlx {
namespace {

constexpr std::chrono::microseconds kNap(200);

bool are_done(const std::vector<mx::array>& arrays) {
  try {
    return std::ranges::all_of(arrays, [](const mx::array& array) { return array.is_available(); });
  } catch (const std::exception&) {
    return true;  // whoever reads them meets the same fault, and reports it
  }
}

}  // namespace

// As MLX's own state belongs to the process, so does this. It is never destroyed: at exit, MLX's
// statics may have gone before it.
MlxThread& MlxThread::instance() {
  static auto* const thread = new MlxThread;
  return *thread;
}

MlxThread::MlxThread() { std::thread(&MlxThread::serve, this).detach(); }

// Waiting on an array would hold back the next step and let the device run dry, so this polls.
void MlxThread::serve() {
  while (true) {
    const std::optional<Task> task = waiting_.empty() ? tasks_.pop() : tasks_.pop_within(kNap);
    if (task) (*task)();
    poll();
  }
}

MlxThread::Ticket MlxThread::when_done(std::vector<mx::array> arrays, Task then) {
  waiting_.push_back({std::move(arrays), std::move(then)});
  return finished_ + waiting_.size();
}

void MlxThread::poll() {
  while (!waiting_.empty() && are_done(waiting_.front().arrays)) {
    waiting_.front().then();
    waiting_.pop_front();
    ++finished_;
  }
}

void MlxThread::wait_for(Ticket ticket) {
  for (poll(); finished_ < ticket; poll()) std::this_thread::sleep_for(kNap);
}

}  // namespace pd::mlx
