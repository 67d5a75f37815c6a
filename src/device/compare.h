#pragma once

#include <span>
#include <vector>

#include "device/runner.h"

// Running a prompt straight on runners, and measuring how far two such runs are apart.
namespace pd {

struct Trace {
  std::vector<KvSlab> kv;     // [layers]: what the decode runner holds to go on from the prompt
  std::vector<float> logits;  // after the last token
};

// These need idle runners, and throw Error if one fails.

// A step of one item, through all layers.
ItemResult run_alone(Runner& runner, int layers, Item item);

// Reads `prompt` on `readers`, an equal part on each in turn, and hands the KV to `decode`, which
// may be one of them. Leaves `seq` open on `decode`.
void open_with_prompt(const std::vector<Runner*>& readers, Runner& decode, SeqId seq, int layers,
                      std::span<const Token> prompt);

// [layers]: what a runner keeps to go on from `position`, which is all KV, a window or a state.
std::vector<KvSlab> kv_at(Runner& runner, SeqId seq, int position);

// As open_with_prompt, except that `decode` reads the last token.
Trace trace_prompt(const std::vector<Runner*>& readers, Runner& decode, SeqId seq, int layers,
                   std::span<const Token> prompt);

inline Trace trace_prompt(Runner& prefill, Runner& decode, SeqId seq, int layers,
                          std::span<const Token> prompt) {
  return trace_prompt({&prefill}, decode, seq, layers, prompt);
}

struct Disagreement {
  struct Layer {
    double keys = 0;    // each |difference| / |expected|, over all positions
    double values = 0;  // a recurrent state counts as both
  };
  std::vector<Layer> layers;
  double logprob = 0;  // the largest difference among the expected five likeliest tokens
  bool same_top_token = false;

  double worst_kv() const;
};

// A NaN on either side counts as an infinite difference.
Disagreement compare(const Trace& actual, const Trace& expected);
double logprob_difference(std::span<const float> actual_logits,
                          std::span<const float> expected_logits);

}  // namespace pd
