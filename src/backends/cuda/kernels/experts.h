#pragma once

#include "backends/cuda/kernels/kernels.h"

// The kernels of a layer of experts. Choice k of row r is a visit, with the number r * chosen + k.
// No result goes back to the host, so a graph can hold them all.
namespace pd::cuda {

struct Routing {
  const Batch* batch = nullptr;
  int experts = 0;
  int chosen = 0;
  Choice* choices = nullptr;  // [visits]; a row's best comes first
};

// As ExpertsSpec says.
struct Route {
  const float* logits = nullptr;  // [rows][width]
  int width = 0;
  const float* bias = nullptr;  // [experts]; these three may be null
  const float* scales = nullptr;
  const float* choice_bias = nullptr;  // only for a sigmoid router
  float scale = 1;
  bool normalised = true;
};
void route(const Launch& launch, const Routing& routing, const Route& args, int rows);

inline constexpr int kGroupVisits = 64;

// Up to kGroupVisits of one expert's visits, from `first` in the sorted order.
struct VisitGroup {
  int expert = 0;
  int first = 0;
  int count = 0;
};

struct Groups {
  int* visits = nullptr;  // sorted by expert
  VisitGroup* groups = nullptr;
  int count = 0;  // from most_groups; those that are not needed are empty
};
constexpr int most_groups(int experts, int visits) {
  return std::min(visits, experts + visits / kGroupVisits);
}
// The order within an expert varies from run to run, but no result depends on it.
void sort_visits(const Launch& launch, const Routing& routing, const Groups& groups);

// out[visit] = expert * x[visit / visits_per_row] + bias. Types are as for Product.
struct GroupedProduct {
  DeviceMatrix weight;
  Groups groups;
  const void* x = nullptr;
  int visits_per_row = 1;
  const float* bias = nullptr;  // [experts][width]; may be null
  int width = 0;
  void* out = nullptr;  // [visits][width], over inputs_of(activation) if it activates
  DType out_type = DType::kF32;
  bool activates = false;
  Activation activation = Activation::kSilu;
};
void grouped_product(const Launch& launch, const GroupedProduct& args);

// out[row] = (or +=) the weighted sum of its visits' results, from the best down.
struct Combine {
  const float* results = nullptr;  // [visits][width]
  int width = 0;
  float* out = nullptr;
  bool accumulate = false;
  // Both may be null. The first is added too, times the sigmoid of the second.
  const float* shared = nullptr;       // [rows][width]
  const float* shared_gate = nullptr;  // rows lie `gate_pitch` apart
  int gate_pitch = 0;
};
void combine(const Launch& launch, const Routing& routing, const Combine& args, int rows);

}  // namespace pd::cuda
