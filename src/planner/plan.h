#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "planner/profile.h"

// From what is known of the devices and of one request, to who reads which part of its prompt.
// Nothing here has any state.
namespace pd::planner {

struct Device {
  std::string name;
  Capacity capacity;
  Rates rates;
  bool measured = true;
  int host_threads = 0;  // how many of this machine's cores it keeps busy
  std::string obstacle;  // why it cannot be chosen, or ""

  // Both are 0 once it is loaded.
  double load_ms = 0;
  std::size_t weight_bytes = 0;
  std::size_t free_bytes = SIZE_MAX;  // for those weights and the KV

  int held = 0;           // how much of the prompt it has the KV of
  int queued_tokens = 0;  // of other prompts
};

inline constexpr int kDecoder = 0;

// Requests that are read in the same way, and have about as much to read.
using Kind = std::pair<std::vector<int>, int>;
Kind kind_of(const std::vector<int>& readers, int uncached_tokens);

struct Situation {
  int layers = 1;
  Retention retention;
  int cores = 1;
  std::vector<Device> devices;  // the first decodes, and what it holds is the cached prefix
  std::vector<int> named;       // the one or two devices that are to read; none to choose freely
  int prompt_tokens = 1;
  Positions checkpoints;               // whose states and windows the decoder is to be handed
  int answers = 0;                     // that the decoder is writing
  std::map<Kind, double> corrections;  // real times over those that the rates give
};

struct Share {
  int device = 0;
  Range tokens;

  bool operator==(const Share&) const = default;
};

struct Plan {
  std::vector<int> readers;   // the decoder alone, another device, or two that read at once
  std::vector<Share> shares;  // of the uncached tokens: the readers', then the decoder's rest
  double first_token_ms = 0;
  double delay_ms = 0;  // summed over the answers that wait while the decoder reads
  std::string obstacle;
};

struct Choice {
  std::vector<Plan> options;
  std::size_t chosen = 0;
  std::string why;

  const Plan& plan() const { return options[chosen]; }
};

Choice choose(const Situation& situation);

// What the decoder is handed of `tokens`, if another device reads them.
double handed_bytes(const Situation& situation, Range tokens);

// How many times longer two devices take at once than alone, for want of cores.
double crowding(const Situation& situation, int first, int second);

// As `--prefill` would name the readers.
std::string name_of(const Plan& plan, const Situation& situation);

}  // namespace pd::planner
