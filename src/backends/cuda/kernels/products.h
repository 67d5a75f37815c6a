#pragma once

#include "backends/cuda/kernels/kernels.h"

// Several tokens times a matrix, or times the experts that they visit.
namespace pd::cuda {

// Some of one expert's visits, from `first` in the sorted order.
struct VisitGroup {
  int expert = 0;
  int first = 0;
  int count = 0;
};

struct Groups {
  int* visits = nullptr;  // sorted by expert
  VisitGroup* groups = nullptr;
  int count = 0;  // from most_groups; the last ones may be empty
  int size = 0;   // the most visits in one
  // The kernel before makes them. If not, one with `fresh` has run since that did.
  bool fresh = true;
};
constexpr int most_groups(int experts, int visits, int size) {
  return std::min(visits, experts + visits / size);
}

// The sizes of group that the kernels take.
inline constexpr int kFewVisits = 32;
inline constexpr int kPlainVisits = 64;  // the most for plain weights
inline constexpr int kManyVisits = 128;

// For the partial sums of a product whose columns are split over blocks.
struct SplitScratch {
  static constexpr int kPartsPerSm = 2;
  static constexpr std::size_t kPartSums = 256 * kManyVisits;
  static constexpr int kPartArrivals = 16;

  float* sums = nullptr;         // null to split nothing
  unsigned* arrivals = nullptr;  // zero between kernels
};

// out[visit] = weight * x[visit / visits_per_row] + bias, summed in fp32. `x` has the weight's
// type. With groups, a visit's weight is that of its expert; without, each token is one visit.
struct Product {
  DeviceMatrix weight;
  const void* x = nullptr;
  int tokens = 0;  // only without groups
  // [visits][width] in f32; after kActivate, of the weight's type, and narrower by inputs_of.
  void* out = nullptr;
  int width = 0;
  Then then = Then::kStore;
  Activation activation = Activation::kSilu;
  const float* bias = nullptr;  // [experts][width]; may be null
  Groups groups;
  int visits_per_row = 1;
  SplitScratch scratch;
};
void packed_product(const Launch& launch, const Product& args);
void plain_product(const Launch& launch, const Product& args);

}  // namespace pd::cuda
