#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <thread>

#include "server/connection.h"

namespace pd::server {

class ApiError;

// Accepts connections and shares out the places for them. One thread sleeps on all that are between
// requests, and a connection has a thread of its own only from a whole head to the response's end.
// The process must ignore SIGPIPE.
class Listener {
 public:
  // Answers one request, and returns whether the connection may carry another. If the server is
  // `full`, it must be quick.
  using Serve = std::function<bool(Connection&, bool full)>;

  // Raises the process's limit on open files, or takes fewer connections if it cannot.
  Listener(Descriptor socket, int max_connections, const HttpTimeouts& timeouts, Serve serve);
  ~Listener();  // Closes every connection, and waits for the calls of `serve`.

 private:
  struct Place {
    enum class Stage {
      kNew,      // nothing has come yet
      kIdle,     // nothing has come since the last response
      kHead,     // a part of a head has come
      kBusy,     // `thread` has the connection
      kClosing,  // what still comes is dropped, so that the client gets to read our last words
      kClosed,
    };

    Place(Descriptor socket, const HttpTimeouts& timeouts, const Bell& stop)
        : connection(std::move(socket), timeouts, stop) {}
    void enter(Stage next) {
      stage = next;
      since = Clock::now();
    }

    Connection connection;
    Stage stage = Stage::kNew;
    Clock::time_point since = Clock::now();
    std::thread thread;
    bool counted = false;  // among busy_
    bool reusable = false;
    std::atomic<bool> served = false;
  };
  using Stage = Place::Stage;

  void run();
  void take_turn();
  Clock::time_point deadline(const Place& place) const;
  void accept_some();
  bool drop_one(bool even_fresh);
  void receive(Place& place);
  void examine(Place& place);
  void begin_request(Place& place);
  void end_request(Place& place);
  void uncount(Place& place);
  static void refuse(Place& place, const ApiError& error);

  Descriptor socket_;
  int limit_;
  HttpTimeouts timeouts_;
  Serve serve_;
  Bell stop_;
  Bell served_;
  std::atomic<bool> stopping_ = false;

  // These belong to `thread_`.
  std::list<Place> places_;
  int busy_ = 0;
  Clock::time_point accept_from_;
  std::thread thread_;
};

// What a request gets when every place is busy.
ApiError server_full();

}  // namespace pd::server
