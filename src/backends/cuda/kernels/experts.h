#pragma once

#include "backends/cuda/kernels/products.h"

// The kernels of a layer of experts. Choice k of row r is a visit, with the number r * chosen + k.
// No result goes back to the host, so a graph can hold them all.
namespace pd::cuda {

inline constexpr int kMaxExperts = 1024;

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
  // The last expert is a shared one, and every row's last choice. Any gate is in its place among
  // the logits.
  bool adds_shared = false;
  bool shared_gated = false;
};
void route(const Launch& launch, const Routing& routing, const Route& args, int rows);

// The order within an expert varies from run to run, but no result depends on it.
void sort_visits(const Launch& launch, const Routing& routing, const Groups& groups);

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
  // If set, it is added too, and visits with a weight of 0 are left out.
  const float* from_host = nullptr;  // [rows][host_width], in pinned memory
  int host_width = 0;
};
void combine(const Launch& launch, const Routing& routing, const Combine& args, int rows);

}  // namespace pd::cuda
