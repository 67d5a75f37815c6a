#include "backends/cuda/visits.h"

#include <algorithm>
#include <utility>

namespace pd::cuda {

Visits::Visits(Pass& pass, int count, int chosen)
    : pass_(pass),
      choices_(device_zeros<Choice>(pass.max_rows * chosen)),
      sorted_(device_zeros<int>(pass.max_rows * chosen)),
      groups_(device_zeros<VisitGroup>(
          most_groups(count, static_cast<int>(pass.max_rows) * chosen, kFewVisits))) {}

void Visits::begin(int count, int chosen, std::initializer_list<const Projection*> weights) {
  chosen_ = chosen;
  fresh_ = true;
  if (pass_.fused()) return;
  const bool packed = std::ranges::all_of(weights, [](const Projection* weight) {
    return std::ranges::all_of(weight->parts, &DeviceMatrix::packed);
  });
  const int visits = pass_.rows() * chosen;
  const bool few = visits <= count * kFewVisits * 5 / 8;
  const int size = !packed ? kPlainVisits : few ? kFewVisits : kManyVisits;
  grouping_ = {sorted_.get(), groups_.get(), most_groups(count, visits, size), size};
  sort_visits(pass_.next_launch(), {pass_.grids().batch, count, chosen, choices()}, grouping_);
}

void Visits::multiply(const Product& product) {
  const Projection& weight = product.weight;
  const bool activates = product.activation.has_value();
  const Activation activation = product.activation.value_or(Activation::kSilu);
  const Then then = activates ? Then::kActivate : product.summed ? Then::kAdd : Then::kStore;
  grouping_.fresh = std::exchange(fresh_, false);
  if (!pass_.fused()) {
    return pass_.multiply(weight, product.input,
                          {.out = product.out,
                           .then = then,
                           .activation = activation,
                           .bias = product.bias,
                           .groups = grouping_,
                           .visits_per_row = product.by_visit ? 1 : chosen_});
  }
  pass_.matvec(weight, product.input,
               {.out = static_cast<float*>(product.out),
                .then = then,
                .activation = activation,
                .bias = product.bias,
                .chosen = {.choices = choices(),
                           .count = chosen_,
                           .fresh = grouping_.fresh,
                           .x_step = product.by_visit ? weight.cols : 0,
                           .summed = product.summed}});
}

}  // namespace pd::cuda
