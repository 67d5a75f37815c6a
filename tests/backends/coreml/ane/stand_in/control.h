#pragma once

// How a test steers and watches the stand-in for Core ML.
namespace pd::stand_in {

// Holds one "PLACE:FAULT". It is read at each call, and child processes inherit it.
//
//   compile, load, predict, plan   fail (an NSError), raise (an exception), hang, crash, kill,
//                                  chatter (on standard output), uncompiled (a line in the log)
//   load                           functions (refuses to choose one)
//   predict                        wrong (numbers), misshapen, short (of memory), missing (output)
//   plan                           cpu (every op), mixed (softmax on the CPU, tanh on the GPU)
//   surface, energy                fail
//   system                         intel (no Neural Engine), 13 (no list of devices), 14.0 (no
//                                  plan, and one function)
inline constexpr const char* kFaultVariable = "PD_STAND_IN_FAULT";

// For this process. The library's pd_stand_in_count fills it in.
struct Counts {
  int violations = 0;  // breaches of the rules, each also printed and raised as an exception
  int objects = 0;     // alive now
  int surfaces = 0;    // this and the rest only ever grow
  int compiles = 0;
  int predictions = 0;
  int backings_used = 0;
  int backings_ignored = 0;
};

}  // namespace pd::stand_in
