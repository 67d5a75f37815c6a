#pragma once

#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/pass.h"

namespace pd::cuda {

// Products in which each row visits a few of many matrices. A fused pass reads just those; more
// tokens are grouped, so that a matrix is read once for each group.
class Visits {
 public:
  struct Product {
    const Projection& weight;
    Pass::Input input;
    bool by_visit = false;  // whether the input has a row for each visit, or one for each token
    const float* bias = nullptr;
    std::optional<Activation> activation;  // only for a projection in one part
    void* out = nullptr;  // a row for each visit: f32, or the pass's type after an activation
    bool summed = false;  // as for Matvec; the one result is then added to `out`
  };

  // For up to `chosen` of up to `count` matrices.
  Visits(Pass& pass, int count, int chosen);

  // Where the next choices are to be written.
  Choice* choices() const { return choices_.get(); }
  // Once they have been queued, for products with these weights.
  void begin(int count, int chosen, std::initializer_list<const Projection*> weights);
  void multiply(const Product& product);

 private:
  Pass& pass_;
  DeviceArray<Choice> choices_;
  DeviceArray<int> sorted_;
  DeviceArray<VisitGroup> groups_;
  Groups grouping_;
  int chosen_ = 0;
  bool fresh_ = false;
};

}  // namespace pd::cuda
