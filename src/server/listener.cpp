#include "server/listener.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "server/api_error.h"

namespace pd::server {
namespace {

using namespace std::chrono_literals;

// Beyond the limit, so that a full server can still hear a request and answer it.
constexpr int kSparePlaces = 32;
// A client that has been waited for this long is no longer about to send.
constexpr auto kFresh = 1s;
// After the system has run out of something.
constexpr auto kRetryPause = 50ms;

// Leaves descriptors for the rest of the process: files, devices, and pulls from workers.
int fit_open_files(int connections) {
  constexpr rlim_t kOthers = 512;
  const rlim_t wanted = connections + kSparePlaces + kOthers;
  rlimit files = {};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur >= wanted) return connections;
  const rlimit raised = {std::min(wanted, files.rlim_max), files.rlim_max};
  if (::setrlimit(RLIMIT_NOFILE, &raised) == 0) files = raised;
  const auto ours = static_cast<int>(files.rlim_cur - std::min(kOthers, files.rlim_cur / 4));
  return std::min(std::max(ours - kSparePlaces, 1), connections);
}

std::string_view reason_for(int status) {
  return status == 400   ? "Bad Request"
         : status == 408 ? "Request Timeout"
         : status == 431 ? "Request Header Fields Too Large"
                         : "Service Unavailable";
}

}  // namespace

ApiError server_full() {
  return {503, "every connection that the server takes is busy; try again shortly", "",
          "too_many_connections"};
}

Listener::Listener(Descriptor socket, int max_connections, const HttpTimeouts& timeouts,
                   Serve serve)
    : socket_(std::move(socket)),
      limit_(fit_open_files(max_connections)),
      timeouts_(timeouts),
      serve_(std::move(serve)),
      thread_([this] { run(); }) {}

Listener::~Listener() {
  stopping_ = true;
  stop_.ring();
  thread_.join();
}

void Listener::run() {
  while (!stopping_) {
    try {
      take_turn();
    } catch (const std::bad_alloc&) {
      std::this_thread::sleep_for(kRetryPause);
    }
  }
  socket_ = Descriptor();
  places_.remove_if([](const Place& place) { return place.stage != Stage::kBusy; });
  for (Place& place : places_) place.thread.join();
  places_.clear();
}

// Sleeps until something happens or is due, and sees to it.
void Listener::take_turn() {
  const bool accepting = Clock::now() >= accept_from_;
  std::vector<pollfd> watched = {
      {accepting ? socket_.fd() : -1, POLLIN}, {served_.fd(), POLLIN}, {stop_.fd(), POLLIN}};
  std::size_t next = watched.size();
  Clock::time_point wake = accepting ? Clock::time_point::max() : accept_from_;
  for (const Place& place : places_) {
    watched.push_back({place.stage == Stage::kBusy ? -1 : place.connection.socket(), POLLIN});
    wake = std::min(wake, deadline(place));
  }
  if (::poll(watched.data(), watched.size(), milliseconds_until(wake)) < 0 && errno != EINTR) {
    std::this_thread::sleep_for(kRetryPause);
  }

  if (watched[1].revents != 0) served_.clear();
  // First, so that their places are free for the rest.
  for (Place& place : places_) {
    if (place.served) uncount(place);
  }
  const Clock::time_point now = Clock::now();
  for (Place& place : places_) {
    if (watched[next++].revents != 0) receive(place);
    if (place.served) end_request(place);
    if (now < deadline(place)) continue;
    if (place.stage == Stage::kHead) {
      refuse(place, {408, "the request's headers came too slowly; send it again"});
    } else {
      place.stage = Stage::kClosed;
    }
  }
  places_.remove_if([](const Place& place) { return place.stage == Stage::kClosed; });
  if (watched[0].revents != 0) accept_some();
}

Clock::time_point Listener::deadline(const Place& place) const {
  if (place.stage == Stage::kBusy) return Clock::time_point::max();
  return place.since + (place.stage == Stage::kIdle ? timeouts_.idle : timeouts_.request);
}

// So few at a time that each has a turn to be heard before newer ones can push it out.
void Listener::accept_some() {
  constexpr int kBatch = kSparePlaces / 2;
  const auto has_no_thread = [](const Place& place) { return place.stage != Stage::kBusy; };
  for (int i = 0; i < kBatch; ++i) {
    // The spare places are taken by refusals, which end soon.
    if (std::ssize(places_) >= limit_ + kSparePlaces &&
        std::ranges::count_if(places_, has_no_thread) < kBatch) {
      accept_from_ = Clock::now() + kRetryPause;
      return;
    }
    const int socket = ::accept(socket_.fd(), nullptr, nullptr);
    if (socket < 0) {
      if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED) return;
      // Linux says this even if nobody is waiting, which only the first try rules out.
      const bool no_files = errno == EMFILE || errno == ENFILE;
      if (no_files && (i > 0 || drop_one(false))) return;
      accept_from_ = Clock::now() + kRetryPause;
      return;
    }
    places_.emplace_back(Descriptor(socket), timeouts_, stop_);
    while (std::ssize(places_) > limit_ && drop_one(false)) continue;
    if (std::ssize(places_) > limit_ + kSparePlaces) drop_one(true);
  }
}

// Closes the connection that has been waited for longest, if any.
bool Listener::drop_one(bool even_fresh) {
  const Clock::time_point stale = Clock::now() - kFresh;
  auto oldest = places_.end();
  for (auto place = places_.begin(); place != places_.end(); ++place) {
    const bool fresh = place->stage != Stage::kIdle && place->since > stale;
    if (place->stage == Stage::kBusy || (fresh && !even_fresh)) continue;
    if (oldest == places_.end() || place->since < oldest->since) oldest = place;
  }
  if (oldest == places_.end()) return false;
  // Clients expect to lose an idle connection, and no other.
  if (oldest->stage == Stage::kNew || oldest->stage == Stage::kHead) refuse(*oldest, server_full());
  places_.erase(oldest);
  return true;
}

void Listener::receive(Place& place) {
  Connection& connection = place.connection;
  if (!connection.receive()) {
    place.stage = Stage::kClosed;
  } else if (place.stage == Stage::kClosing) {
    connection.skip(connection.unread().size());
  } else {
    examine(place);
  }
}

// Only finds where the head ends. Parsing it is for `serve_`.
void Listener::examine(Place& place) {
  Connection& connection = place.connection;
  // Some clients end a body with a line break that they did not count.
  connection.skip(
      std::min(connection.unread().find_first_not_of("\r\n"), connection.unread().size()));
  const std::string_view head = connection.unread().substr(0, kMaxHeadBytes);
  if (head.empty()) return;
  if (place.stage != Stage::kHead) place.enter(Stage::kHead);

  const std::string_view line = head.substr(0, head.find('\n'));
  if (line.size() < head.size() && !line.ends_with(" HTTP/1.1\r") &&
      !line.ends_with(" HTTP/1.0\r")) {
    refuse(place, {400, "the request is not well-formed HTTP"});
  } else if (head.find("\r\n\r\n") != std::string_view::npos) {
    begin_request(place);
  } else if (head.size() == kMaxHeadBytes) {
    refuse(place,
           {431, fmt::format("the headers are over the limit of {} KiB", kMaxHeadBytes >> 10)});
  }
}

void Listener::begin_request(Place& place) {
  // A request whose body has stalled gives way.
  for (auto other = places_.begin(); busy_ >= limit_ && other != places_.end(); ++other) {
    if (other->counted && other->connection.give_up_if_behind(kFresh)) uncount(*other);
  }
  const bool full = busy_ >= limit_;
  place.connection.begin_request();
  try {
    place.thread = std::thread([this, &place, full] {
      try {
        place.reusable = serve_(place.connection, full);
      } catch (const std::exception&) {
        place.reusable = false;
      }
      if (!place.reusable || stopping_) place.connection.hang_up();
      place.served = true;
      served_.ring();
    });
  } catch (const std::system_error&) {
    return refuse(place, server_full());
  }
  place.enter(Stage::kBusy);
  place.counted = !full;
  busy_ += place.counted;
}

void Listener::end_request(Place& place) {
  place.thread.join();
  place.served = false;
  accept_from_ = {};
  uncount(place);
  place.enter(place.reusable ? Stage::kIdle : Stage::kClosing);
  if (place.reusable) examine(place);  // the next request may have come already
}

void Listener::uncount(Place& place) { busy_ -= std::exchange(place.counted, false); }

void Listener::refuse(Place& place, const ApiError& error) {
  const HttpResponse response = error_response(error);
  std::string text = fmt::format(
      "HTTP/1.1 {} {}\r\nConnection: close\r\nContent-Type: {}\r\nContent-Length: {}\r\n",
      response.status, reason_for(response.status), response.content_type, response.body.size());
  for (const auto& [name, value] : response.headers) text += name + ": " + value + "\r\n";
  place.connection.hang_up(text + "\r\n" + response.body);
  place.enter(Stage::kClosing);
}

}  // namespace pd::server
