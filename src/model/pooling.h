#pragma once

#include <span>
#include <string>
#include <vector>

namespace pd {

// How an embedding model turns a text's hidden states into one vector, in the terms of
// sentence-transformers.
struct Pooling {
  enum class Mode { kFirst, kMax, kMean, kMeanOverRoot, kWeightedMean, kLast };

  std::vector<Mode> modes;  // their results are joined end to end
  bool normalised = false;
  int dimensions = 0;       // if above 0, only so many numbers are kept
  int max_tokens = 0;       // if above 0, the longest text that the model was trained on
  std::string prompt;       // goes before every text
  bool as_message = false;  // a text is a user's turn in the chat template

  bool needs_every_position() const { return modes != std::vector{Mode::kLast}; }
};

// One text's vector, built up from its hidden states.
class Pooler {
 public:
  Pooler(const Pooling& pooling, int hidden);

  void add(std::span<const float> state);  // [hidden]; positions come in order
  // The first `dimensions` numbers, with a length of 1 if the model's vectors have that.
  std::vector<float> result(int dimensions) const;

 private:
  std::vector<Pooling::Mode> modes_;
  bool normalised_;
  std::vector<double> kept_;  // [modes][hidden]
  double count_ = 0;
};

}  // namespace pd
