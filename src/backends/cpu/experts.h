#pragma once

#include <vector>

#include "backends/cpu/batch.h"
#include "backends/cpu/mlp.h"

namespace pd::cpu {

// A mixture of experts. Rows are grouped by expert, so each chosen expert is read once and no other
// is read at all. A row adds its experts up from the best down, whatever else is in the batch.
class Experts {
 public:
  Experts(Batch& batch, Mlps& mlps) : batch_(batch), mlps_(mlps) {}

  void run(const ExpertsSpec& spec, int layer, Projector::Output out);

 private:
  struct Choice {
    int expert = 0;
    float weight = 0;
    int visit = 0;  // an index into visitors_ and results_
  };

  static float find_best(const ExpertsSpec& spec, const float* scores, Choice* best);
  static void choose(const ExpertsSpec& spec, const float* scores, Choice* best);
  void choose_by_sigmoid(const ExpertsSpec& spec, int layer, int row, Choice* best) const;
  void route(const ExpertsSpec& spec, int layer);
  void group(const ExpertsSpec& spec);
  void run_chosen(const ExpertsSpec& spec, int layer);
  void combine(const ExpertsSpec& spec, int layer, Projector::Output out);

  Batch& batch_;
  Mlps& mlps_;
  std::vector<Choice> choices_;  // [rows][chosen], the best first
  std::vector<Range> visits_;    // [experts]
  std::vector<int> visitors_;    // [visits]: the row
  std::vector<int> busiest_;     // the experts that have visits, from the most to the fewest
  std::vector<Mlps::Call> calls_;
  Activations scores_, ranked_, results_, sums_;
  Activations dense_,
      shared_gates_;  // the dense or shared MLP's results, and the gates of the latter
};

}  // namespace pd::cpu
