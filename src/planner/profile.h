#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include "device/runner.h"
#include "model/spec.h"

// What has been measured of one device with one model, and the rates that follow from it.
namespace pd::planner {

// How much of attention's work has a window, and so stops growing with the position.
struct Windowed {
  double share = 0;
  int window = 0;  // the widest
};

// The time for some positions to go through all layers.
struct Cost {
  double step_ms = 0;      // for each step, however short
  double token_ms = 1;     // for each token, padding too
  double position_ms = 0;  // for each token and each position before it that it sees
  Windowed windowed;

  double of(Range tokens, const Capacity& capacity) const;
};

struct Rates {
  Cost read;    // two tokens or more
  Cost answer;  // one token, with its sample
  // How fast the device takes KV in, or for another machine, how fast KV comes from it.
  double link_bytes_a_ms = INFINITY;
};

struct Sample {
  Range tokens;
  double ms = 0;
};

struct Profile {
  Capacity capacity;
  std::vector<Sample> reads;  // oldest first; none if the device has not been measured
  std::vector<Sample> answers;
  double link_bytes_a_ms = 0;  // 0 if unknown
  double load_ms = 0;
  std::int64_t measured_at = 0;  // in seconds since 1970

  // Keeps the latest few samples of each size and depth.
  void add_read(Sample sample);
  void add_answer(Sample sample);
  // Of a pull from another machine: learns what it shows of the link, and returns the rest, which
  // is that machine's reading.
  Sample take_link_from(Sample pull, double bytes, const RemoteTiming& remote);
};

// The least relative error. Where the samples say little of attention's cost, the model's shape
// does.
Rates fit(const Profile& profile, const ModelSpec& spec);

// Throws Error if the time does not grow with the work, as when lazy work is timed before it is
// done.
void check_plausible(const Profile& profile, const ModelSpec& spec);

}  // namespace pd::planner
