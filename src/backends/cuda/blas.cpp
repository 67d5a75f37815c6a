#include "backends/cuda/blas.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <map>
#include <tuple>

#include "backends/cuda/resources.h"
#include "base/error.h"

namespace pd::cuda {
namespace {

constexpr std::size_t kWorkspaceBytes = std::size_t{32} << 20;

std::string library_name() { return fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR); }

// The system's copy, or else that of the toolkit we were built with. It is never closed.
void* open_library() {
  void* library = ::dlopen(library_name().c_str(), RTLD_LAZY);
  return library ? library
                 : ::dlopen((PD_CUDA_LIBRARY_DIR "/" + library_name()).c_str(), RTLD_LAZY);
}

// A function of the library that throws Error instead of returning a status.
template <class Signature>
class Function {
 public:
  Function(void* library, const char* name)
      : name_(name), call_(reinterpret_cast<Signature*>(::dlsym(library, name))) {
    if (!call_) fail("{} lacks {}; reinstall the CUDA toolkit", library_name(), name);
  }

  Signature* unchecked() const { return call_; }

  template <class... Args>
  void operator()(Args... args) const {
    const cublasStatus_t status = call_(args...);
    if (status == CUBLAS_STATUS_ALLOC_FAILED) check(cudaErrorMemoryAllocation);
    if (status != CUBLAS_STATUS_SUCCESS) {
      fail("{} failed with status {}; use --device cpu", name_, static_cast<int>(status));
    }
  }

 private:
  const char* name_;
  Signature* call_;
};

cudaDataType type_code(DType type) {
  return type == DType::kF32 ? CUDA_R_32F : type == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF;
}

// One shape of product. The descriptors live here rather than in the library, so nothing needs
// destroying. It is column-major, so it sees out^T = weight * x^T.
struct Plan {
  cublasLtMatmulDescOpaque_t operation;
  cublasLtMatrixLayoutOpaque_t weight, x, out;
  cublasLtMatmulHeuristicResult_t choice;
};

}  // namespace

struct Blas::State {
  cudaStream_t stream;
  void* library;
  Function<decltype(cublasLtCreate)> create{library, "cublasLtCreate"};
  Function<decltype(cublasLtDestroy)> destroy{library, "cublasLtDestroy"};
  Function<decltype(cublasLtMatmul)> matmul{library, "cublasLtMatmul"};
  Function<decltype(cublasLtMatmulAlgoGetHeuristic)> choose{library,
                                                            "cublasLtMatmulAlgoGetHeuristic"};
  Function<decltype(cublasLtMatmulDescInit_internal)> describe{library,
                                                               "cublasLtMatmulDescInit_internal"};
  Function<decltype(cublasLtMatmulDescSetAttribute)> set{library, "cublasLtMatmulDescSetAttribute"};
  Function<decltype(cublasLtMatrixLayoutInit_internal)> lay_out{
      library, "cublasLtMatrixLayoutInit_internal"};
  Function<decltype(cublasLtMatmulPreferenceInit_internal)> prefer{
      library, "cublasLtMatmulPreferenceInit_internal"};
  Function<decltype(cublasLtMatmulPreferenceSetAttribute)> limit{
      library, "cublasLtMatmulPreferenceSetAttribute"};

  DeviceArray<> workspace = device_zeros(kWorkspaceBytes);
  cublasLtHandle_t handle = nullptr;
  std::map<std::tuple<int, int, int, DType, DType>, Plan> plans;

  Plan make_plan(const DeviceMatrix& weight, int rows, DType out_type) const {
    Plan plan = {};
    const cublasOperation_t transposed = CUBLAS_OP_T;
    describe(&plan.operation, sizeof(plan.operation), CUBLAS_COMPUTE_32F, CUDA_R_32F);
    set(&plan.operation, CUBLASLT_MATMUL_DESC_TRANSA, &transposed, sizeof(transposed));
    const cudaDataType type = type_code(weight.type);
    lay_out(&plan.weight, sizeof(plan.weight), type, weight.cols, weight.rows, weight.cols);
    lay_out(&plan.x, sizeof(plan.x), type, weight.cols, rows, weight.cols);
    lay_out(&plan.out, sizeof(plan.out), type_code(out_type), weight.rows, rows, weight.rows);

    cublasLtMatmulPreferenceOpaque_t preference = {};
    const std::uint64_t bytes = kWorkspaceBytes;
    const std::uint32_t only_fp32 = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    prefer(&preference, sizeof(preference));
    limit(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &bytes, sizeof(bytes));
    limit(&preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &only_fp32, sizeof(only_fp32));
    int found = 0;
    choose(handle, &plan.operation, &plan.weight, &plan.x, &plan.out, &plan.out, &preference, 1,
           &plan.choice, &found);
    if (found == 0) fail("cuBLASLt has no kernel for this model's shape; use --device cpu");
    return plan;
  }
};

std::string Blas::obstacle() {
  if (open_library()) return "";
  return fmt::format("{} was not found; install cuBLAS, or run `make cuda-toolkit`",
                     library_name());
}

Blas::Blas(cudaStream_t stream) {
  void* library = open_library();
  if (!library) throw Error(obstacle());
  state_ = std::make_unique<State>(stream, library);
  state_->create(&state_->handle);
}

Blas::~Blas() { state_->destroy.unchecked()(state_->handle); }

void Blas::multiply(const DeviceMatrix& weight, const void* x, int rows, void* out, DType out_type,
                    bool accumulate) {
  State& state = *state_;
  const std::tuple shape = {weight.rows, weight.cols, rows, weight.type, out_type};
  if (!state.plans.contains(shape)) state.plans[shape] = state.make_plan(weight, rows, out_type);
  Plan& plan = state.plans[shape];
  const float one = 1;
  const float kept = accumulate ? 1 : 0;
  state.matmul(state.handle, &plan.operation, &one, weight.data, &plan.weight, x, &plan.x, &kept,
               out, &plan.out, out, &plan.out, &plan.choice.algo, state.workspace.get(),
               kWorkspaceBytes, state.stream);
}

}  // namespace pd::cuda
