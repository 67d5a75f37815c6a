#include "backends/cuda/host_calls.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace pd::cuda {

HostCalls::HostCalls(std::vector<Call> calls, int most_rows) : calls_(std::move(calls)) {
  constexpr std::size_t kLine = 256;
  const auto bytes_for = [&](int Call::* count, std::size_t each) {
    return round_up(std::ranges::max(calls_, {}, count).*count * each * most_rows, kLine);
  };
  const std::size_t choices_at = 2 * kLine + bytes_for(&Call::inputs, sizeof(float));
  const std::size_t results_at = choices_at + bytes_for(&Call::choices, sizeof(Choice));
  pinned_ = try_pin(results_at + bytes_for(&Call::results, sizeof(float)));
  if (!pinned_) check(cudaErrorMemoryAllocation);
  std::byte* first = pinned_.get();
  std::memset(first, 0, 2 * kLine);
  mailbox_ = {array_at<Mailbox::Request>(first),   array_at<std::uint32_t>(first + kLine),
              array_at<float>(first + 2 * kLine),  array_at<Choice>(first + choices_at),
              array_at<float>(first + results_at), counts_.get()};
  thread_ = std::thread([this] { listen(); });
}

HostCalls::~HostCalls() {
  set(State::kStopped);
  thread_.join();
}

void HostCalls::set(State state) {
  state_ = state;
  state_.notify_one();
}

void HostCalls::serve(cudaStream_t stream, const std::function<void()>& enqueue) {
  set(State::kServing);
  try {
    enqueue();
    sleep_until_idle(stream);
  } catch (...) {
    cudaStreamSynchronize(stream);
    set(State::kIdle);
    throw;
  }
  set(State::kIdle);
  [[maybe_unused]] const auto seen =
      std::atomic_ref(*mailbox_.answered).load();  // and all before it
  if (fault_) std::rethrow_exception(std::exchange(fault_, nullptr));
}

void HostCalls::listen() {
  std::uint32_t answered = 0;
  for (unsigned polls = 0; state_ != State::kStopped; state_.wait(State::kIdle)) {
    const Mailbox::Request request = std::atomic_ref(*mailbox_.posted).load();
    if (request.number == answered) {
      if (++polls % 4096 == 0) std::this_thread::yield();
      continue;
    }
    try {
      if (request.rows > 0) calls_[request.call].answer(mailbox_, request.rows);
    } catch (...) {
      fault_ = std::current_exception();
    }
    std::atomic_ref(*mailbox_.answered) = answered = request.number;
  }
}

}  // namespace pd::cuda
