#pragma once

#include <string>

#include "planner/plan.h"

// Whether a split paid, in words. Nothing here has any state.
namespace pd::planner {

// Times that differ by a smaller factor than this cannot be told apart by an estimate.
inline constexpr double kEstimateError = 1.1;

struct Speed {
  double first_token_ms = 0;
  double token_ms = 0;  // for each later token; 0 if that is unknown, or beside the point
};

// Of a decoder that reads all but the `cached` tokens itself.
Speed speed_alone(const Device& decoder, int cached, int prompt_tokens, int output_tokens);

// Such as "no gain".
std::string name_gain(Speed split, Speed unsplit, int output_tokens);

// Whether an estimate for a device with all its threads may date from a time when the machine was
// busy, going by what has just been seen of that device in a split.
bool seems_too_slow(Speed estimate, Speed seen, bool shared_threads);

// Why a free choice leaves a helper out: its obstacle, or such as "about 40 ms slower".
std::string why_unused(const Situation& situation, int helper);

}  // namespace pd::planner
