#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "backends/remote/network.h"
#include "backends/remote/options.h"
#include "base/error.h"

namespace pd::remote {

// The worker cannot be reached, or has gone quiet. It may come back.
class Away : public Error {
 public:
  using Error::Error;
};

// The worker is there, but is not one that we may or can use.
class Unsuitable : public Error {
 public:
  using Error::Error;
};

// The worker is well, but has no room for this request.
class Full : public Error {
 public:
  using Error::Error;
};

struct Address {
  // Throws UsageError for anything but http[s]://HOST[:PORT][/PATH].
  explicit Address(const std::string& text);

  std::string url;   // without a last slash
  std::string host;  // without brackets
  int port = 0;
};

// One POST of JSON that moves on as its Network does. It goes straight to `url`: no proxy, no
// redirect. Dropping it closes the connection.
class Call {
 public:
  // Gets the body of a 200 response piece by piece. It may throw.
  using OnBody = std::function<void(std::string_view)>;

  // `network` must outlive this.
  Call(Network& network, const std::string& url, std::string body, const PeerOptions& options,
       OnBody on_body);
  ~Call();

  // Whether the response has ended. Throws Away, Unsuitable, or else Full or Error if the fault is
  // only this request's.
  bool ended() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace pd::remote
