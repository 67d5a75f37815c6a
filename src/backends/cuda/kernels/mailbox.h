#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "backends/cuda/kernels/repack.h"

// How kernels ask the host for a product and wait for it, with no call to the driver, so that a
// graph can hold all of a step. One request is open at a time.
namespace pd::cuda {

struct Mailbox {
  struct alignas(8) Request {
    std::uint32_t number = 0;  // counts from 1
    std::uint16_t call = 0;
    std::uint16_t rows = 0;
  };

  // In pinned memory. Rows there have no padding.
  Request* posted = nullptr;
  std::uint32_t* answered = nullptr;
  float* input = nullptr;
  Choice* choices = nullptr;
  float* result = nullptr;
  // On the device: the requests so far, and a count that is zero between kernels.
  unsigned* counts = nullptr;
};

struct Send {
  const Batch* batch = nullptr;
  int call = 0;
  const void* x = nullptr;  // [rows][size, padded]
  DType type = DType::kF32;
  int size = 0;
  const float* norm = nullptr;  // may be null
  float eps = 0;
  // For experts. The host's copy of a choice has a weight of 0 if the expert has a slot, and
  // otherwise the device's has.
  Choice* choices = nullptr;  // [rows][chosen]
  int chosen = 0;
  const int* slots = nullptr;
};
void send(const Launch& launch, const Mailbox& mailbox, const Send& args, int rows);
void await_answer(const Launch& launch, const Mailbox& mailbox);

// Puts the results of some matrices side by side, or activates them.
struct Receive {
  const Batch* batch = nullptr;
  std::array<int, kMostSources> widths = {};
  std::optional<Activation> activation;
  void* out = nullptr;  // [rows][width]
  int width = 0;
  DType out_type = DType::kF32;
};
void receive(const Launch& launch, const Mailbox& mailbox, const Receive& args, int rows);

}  // namespace pd::cuda
