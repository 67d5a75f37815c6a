#include "backends/cuda/visits.h"

#include <utility>

namespace pd::cuda {

Visits::Visits(Pass& pass, int count, int chosen)
    : pass_(pass),
      choices_(device_zeros<Choice>(pass.max_rows * chosen)),
      sorted_(device_zeros<int>(pass.max_rows * chosen)),
      groups_(
          device_zeros<VisitGroup>(most_groups(count, static_cast<int>(pass.max_rows) * chosen))) {}

Groups Visits::groups() const {
  return {sorted_.get(), groups_.get(), most_groups(count_, pass_.rows() * chosen_)};
}

void Visits::begin(int count, int chosen) {
  count_ = count;
  chosen_ = chosen;
  fresh_ = true;
  if (!pass_.fused())
    sort_visits(pass_.in_order(), {pass_.grids().batch, count, chosen, choices()}, groups());
}

void Visits::multiply(const Product& product) {
  const Projection& weight = product.weight;
  const bool activates = product.activation.has_value();
  const Activation activation = product.activation.value_or(Activation::kSilu);
  if (pass_.fused()) {
    const Matvec::Chosen chosen = {
        .choices = choices(),
        .count = chosen_,
        .fresh = std::exchange(fresh_, false),
        .x_step = product.by_visit ? weight.cols : 0,
        .out_step = weight.rows / (activates ? inputs_of(activation) : 1),
        .bias_step = weight.rows};
    return pass_.matvec(weight, product.input,
                        {.out = static_cast<float*>(product.out),
                         .then = activates ? Matvec::kActivate : Matvec::kStore,
                         .activation = activation,
                         .bias = product.bias,
                         .chosen = chosen});
  }
  const void* x = pass_.narrow(product.input, pass_.type());
  for (const DeviceMatrix& part : weight.parts) {
    grouped_product(
        pass_.in_order(),
        {part, groups(), x, product.by_visit ? 1 : chosen_, product.bias, weight.rows, product.out,
         product.wide_out ? DType::kF32 : pass_.type(), activates, activation});
  }
}

}  // namespace pd::cuda
