#include "backends/remote/pull.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace pd::remote {
namespace {

// The KV is good whatever the report says, so a bad one is only left out.
std::optional<RemoteTiming> read_report(std::string_view text, int length, double latency_ms) {
  try {
    const Json report = parse_json(text, "its report");
    const double cached = report.at("cached");
    const double read_ms = report.at("read_ms");
    if (cached < 0 || cached >= length || read_ms <= 0) return std::nullopt;
    return RemoteTiming{static_cast<int>(cached), read_ms, latency_ms};
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace

Pull::Pull(Network& network, Peer& peer, Wanted wanted)
    : peer_(peer),
      wanted_(std::move(wanted)),
      known_engine_(peer.status().engine_id),
      reader_(wanted_.retention.layers(), prompt_hash(wanted_.tokens)),
      filled_(wanted_.retention.layers().size(), wanted_.from),
      call_(network, peer.address().url + "/kv/pull", request_body(), peer.options(),
            [this](std::string_view bytes) {
              reader_.push(bytes, [this](Frame frame) { take(std::move(frame)); });
            }) {}

std::string Pull::request_body() const {
  Json body = {{"protocol", kProtocol},
               {"known_engine_id", known_engine_},
               {"tokens", wanted_.tokens},
               {"from", wanted_.from},
               {"checkpoints", wanted_.stops},
               {"by_layer", wanted_.by_layer},
               {"q8", peer_.options().q8},
               {"wait_frame_ms", std::max<std::int64_t>(peer_.options().timeout.count() / 4, 1)}};
  if (wanted_.ticket) body["handle"] = *wanted_.ticket;
  if (!wanted_.cache_salt.empty()) body["cache_salt"] = wanted_.cache_salt;
  return body.dump();
}

bool Pull::ended() const {
  const bool closed = call_.ended();
  if (ended_) return true;
  if (closed) fail("its stream ended early");
  // Its device may hang while its server goes on sending wait frames.
  const auto limit = peer_.options().timeout * PeerOptions::kPatienceFactor;
  if (Clock::now() - last_kv_ > limit)
    fail<Away>("it sent no KV for {:g} s", milliseconds(limit) / 1e3);
  return false;
}

void Pull::take(Frame frame) {
  // These may come before the start too, from a worker that is still hashing its weights.
  if (frame.kind == FrameKind::kWait && !ended_) return;
  if (ended_ || started_ == (frame.kind == FrameKind::kStart)) fail("its frames are out of order");
  const int length = static_cast<int>(wanted_.tokens.size());
  const KvSlab& slab = frame.slab;
  switch (frame.kind) {
    case FrameKind::kStart:
      latency_ms_ = milliseconds(Clock::now() - last_kv_);
      peer_.accept(frame.text, known_engine_);
      started_ = true;
      break;
    case FrameKind::kKv:
    case FrameKind::kState:
      if (slab.tokens.begin != filled_[slab.layer] || slab.tokens.end > length) {
        fail("it sent KV that was not asked for");
      }
      if (!wanted_.retention.suffices(slab, wanted_.stops)) fail("it left some KV out");
      filled_[slab.layer] = slab.tokens.end;
      last_kv_ = Clock::now();
      peer_.count_received(frame.wire_bytes);
      if (wanted_.sink) wanted_.sink(std::move(frame.slab));
      break;
    case FrameKind::kWait:
      break;
    case FrameKind::kError:
      fail("it reported {:?}", frame.text.substr(0, 300));
    case FrameKind::kEnd:
      if (std::ranges::count(filled_, length) != std::ssize(filled_)) fail("it left some KV out");
      work_ = read_report(frame.text, length, latency_ms_);
      ended_ = true;
      break;
  }
}

}  // namespace pd::remote
