#include "backends/remote/network.h"

#include <curl/curl.h>
#include <poll.h>

#include <algorithm>
#include <map>
#include <vector>

#include "base/error.h"
#include "base/system.h"

namespace pd::remote {

struct Network::State {
  CURLM* multi = curl_multi_init();
  std::vector<pollfd> sockets;  // what libcurl waits for, and until when
  std::optional<Clock::time_point> timer;
  std::map<CURL*, CURLcode> results;

  static int watch(CURL* /*easy*/, curl_socket_t socket, int what, void* self, void* /*ours*/) {
    std::vector<pollfd>& all = static_cast<State*>(self)->sockets;
    std::erase_if(all, [&](const pollfd& known) { return known.fd == socket; });
    const int events = (what & CURL_POLL_IN ? POLLIN : 0) | (what & CURL_POLL_OUT ? POLLOUT : 0);
    if (what != CURL_POLL_REMOVE) all.push_back({socket, static_cast<short>(events)});
    return 0;
  }

  static int set_timer(CURLM* /*multi*/, long ms, void* self) {
    State& state = *static_cast<State*>(self);
    state.timer.reset();
    if (ms >= 0) state.timer = Clock::now() + std::chrono::milliseconds(ms);
    return 0;
  }
};

Network::Network() : state_(std::make_unique<State>()) {
  CURLM* multi = state_->multi;
  if (!multi) fail("libcurl failed to start");
  curl_multi_setopt(multi, CURLMOPT_SOCKETFUNCTION, &State::watch);
  curl_multi_setopt(multi, CURLMOPT_SOCKETDATA, state_.get());
  curl_multi_setopt(multi, CURLMOPT_TIMERFUNCTION, &State::set_timer);
  curl_multi_setopt(multi, CURLMOPT_TIMERDATA, state_.get());
}

Network::~Network() { curl_multi_cleanup(state_->multi); }

void Network::advance(std::chrono::milliseconds patience) {
  State& state = *state_;
  if (state.timer) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(*state.timer - Clock::now());
    patience = std::clamp(left, {}, patience);
  }
  int count = 0;
  if (::poll(state.sockets.data(), state.sockets.size(), static_cast<int>(patience.count())) > 0) {
    const std::vector<pollfd> polled = state.sockets;  // which acting changes
    for (const pollfd& socket : polled) {
      if (socket.revents == 0) continue;
      const int events = (socket.revents & POLLOUT ? CURL_CSELECT_OUT : 0) |
                         (socket.revents & ~POLLOUT ? CURL_CSELECT_IN : 0);
      curl_multi_socket_action(state.multi, socket.fd, events, &count);
    }
  }
  if (state.timer && *state.timer <= Clock::now()) {
    state.timer.reset();
    curl_multi_socket_action(state.multi, CURL_SOCKET_TIMEOUT, 0, &count);
  }
  while (const CURLMsg* ended = curl_multi_info_read(state.multi, &count)) {
    state.results[ended->easy_handle] = ended->data.result;
  }
}

void Network::add(void* easy) {
  if (curl_multi_add_handle(state_->multi, easy) != CURLM_OK) fail("libcurl failed to start");
}

void Network::remove(void* easy) {
  curl_multi_remove_handle(state_->multi, easy);
  state_->results.erase(easy);
}

std::optional<int> Network::result(void* easy) const {
  const auto found = state_->results.find(easy);
  if (found == state_->results.end()) return std::nullopt;
  return found->second;
}

}  // namespace pd::remote
