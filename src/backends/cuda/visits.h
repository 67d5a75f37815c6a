#pragma once

#include "backends/cuda/kernels/experts.h"
#include "backends/cuda/pass.h"

namespace pd::cuda {

// Products in which each row visits a few of many matrices. A single token reads just those; more
// tokens are grouped, so that a matrix is read once for every kGroupVisits of them.
class Visits {
 public:
  struct Product {
    const Projection& weight;
    Pass::Input input;
    bool by_visit = false;  // whether the input has a row for each visit, or one for each token
    const float* bias = nullptr;
    std::optional<Activation> activation;  // only for a projection in one part
    void* out = nullptr;                   // a row for each visit
    bool wide_out = true;                  // f32, or else the pass's type
  };

  // For up to `chosen` of up to `count` matrices.
  Visits(Pass& pass, int count, int chosen);

  // Where the next choices are to be written.
  Choice* choices() const { return choices_.get(); }
  // Once they have been queued.
  void begin(int count, int chosen);
  void multiply(const Product& product);

 private:
  Groups groups() const;

  Pass& pass_;
  DeviceArray<Choice> choices_;
  DeviceArray<int> sorted_;
  DeviceArray<VisitGroup> groups_;
  int count_ = 0;
  int chosen_ = 0;
  bool fresh_ = false;
};

}  // namespace pd::cuda
