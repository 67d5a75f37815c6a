#include "backends/cuda/kernels/common.cuh"
#include "backends/cuda/kernels/mailbox.h"

namespace pd::cuda {
namespace {

constexpr int kSendThreads = 1024;
constexpr int kThreads = 256;

// The grid is [rows].
template <class T>
__global__ void __launch_bounds__(kSendThreads)
    send_kernel(const Mailbox mailbox, const Send args) {
  follow_previous();
  const std::size_t row = blockIdx.x;
  const int rows = args.batch->row_count;
  if (row < rows) {
    const T* x = static_cast<const T*>(args.x) + row * round_up(args.size, +kPad);
    float squares = 0;
    for (int i = threadIdx.x; args.norm && i < args.size; i += kSendThreads)
      squares += static_cast<float>(x[i]) * static_cast<float>(x[i]);
    const float scale = args.norm ? rsqrtf(block_sum(squares) / args.size + args.eps) : 1;
    for (int i = threadIdx.x; i < args.size; i += kSendThreads) {
      mailbox.input[row * args.size + i] =
          static_cast<float>(x[i]) * scale * (args.norm ? args.norm[i] : 1);
    }
    for (int i = threadIdx.x; i < args.chosen; i += kSendThreads) {
      Choice& choice = args.choices[row * args.chosen + i];
      const bool is_here = args.slots[choice.expert] >= 0;
      mailbox.choices[row * args.chosen + i] = {choice.expert, is_here ? 0 : choice.weight};
      if (!is_here) choice.weight = 0;
    }
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  if (gridDim.x > 1) {
    __threadfence_system();
    if (!arrives_last(mailbox.counts + 1, gridDim.x)) return;
  }
  const std::uint64_t number = ++mailbox.counts[0];
  __threadfence_system();
  *reinterpret_cast<volatile std::uint64_t*>(mailbox.posted) =
      number | std::uint64_t{1} * args.call << 32 | std::uint64_t{1} * rows << 48;
}

// Later kernels are held back, so that the card is free for others meanwhile.
__global__ void await_kernel(const Mailbox mailbox) {
  wait_for_previous();
  const unsigned number = __ldcg(mailbox.counts);
  while (*static_cast<volatile std::uint32_t*>(mailbox.answered) != number) continue;
  __threadfence_system();
  let_next_start();
}

// The grid is [rows][columns].
template <class T>
__global__ void receive_kernel(const Mailbox mailbox, const __grid_constant__ Receive args) {
  follow_previous();
  const std::size_t row = blockIdx.x;
  const std::size_t rows = args.batch->row_count;
  const int col = blockIdx.y * kThreads + threadIdx.x;
  if (col >= args.width) return;
  const auto result_at = [&](int i) {
    const float* result = mailbox.result;
    for (const int width : args.widths) {
      if (i < width) return __ldcv(result + row * width + i);
      result += rows * width;
      i -= width;
    }
    return 0.0F;
  };
  float value = 0;
  if (row < rows && !args.activation) {
    value = result_at(col);
  } else if (row < rows && col < args.widths[0]) {
    const int up = col + (inputs_of(*args.activation) - 1) * args.widths[0];
    value = activated(*args.activation, result_at(col), result_at(up));
  }
  static_cast<T*>(args.out)[row * args.width + col] = value;
}

}  // namespace

void send(const Launch& launch, const Mailbox& mailbox, const Send& args, int rows) {
  with_type(args.type, [&]<class T>(T) {
    start_small(launch, send_kernel<T>, rows, kSendThreads, mailbox, args);
  });
}

void await_answer(const Launch& launch, const Mailbox& mailbox) {
  start_small(launch, await_kernel, 1, 1, mailbox);
}

void receive(const Launch& launch, const Mailbox& mailbox, const Receive& args, int rows) {
  with_type(args.out_type, [&]<class T>(T) {
    start_small(launch, receive_kernel<T>, dim3(rows, ceil_div(args.width, kThreads)), kThreads,
                mailbox, args);
  });
}

}  // namespace pd::cuda
