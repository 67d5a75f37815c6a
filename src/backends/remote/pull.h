#pragma once

#include <string>
#include <vector>

#include "backends/remote/call.h"
#include "backends/remote/peer.h"
#include "backends/remote/wire.h"
#include "base/system.h"

namespace pd::remote {

// The KV of `tokens` from position `from` on.
struct Wanted {
  std::vector<Token> tokens;
  int from = 0;
  Retention retention;
  Ticket ticket;
  KvSink sink;
  bool by_layer = false;
  std::string cache_salt;
  Positions stops;  // as Item::tee_stops, with the end of `tokens` as the last
};

// One request for KV, and the checks on what comes back. The sink gets only slabs that are intact,
// from a worker with our model, next in their layer and enough for the stops.
// For one thread at a time.
class Pull {
 public:
  Pull(Network& network, Peer& peer, Wanted wanted);  // The first two must outlive this.

  // As Call::ended. It returns true only when all the KV has come and the worker vouches for it.
  bool ended() const;
  // Once it has ended, if the report made sense.
  const std::optional<RemoteTiming>& work() const { return work_; }

 private:
  std::string request_body() const;
  void take(Frame frame);

  Peer& peer_;
  Wanted wanted_;
  std::string known_engine_;
  FrameReader reader_;
  std::vector<int> filled_;  // [layers]
  bool started_ = false;
  bool ended_ = false;
  std::optional<RemoteTiming> work_;
  double latency_ms_ = 0;
  Clock::time_point last_kv_ = Clock::now();  // or the request
  Call call_;
};

}  // namespace pd::remote
