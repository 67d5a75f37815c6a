if(NOT PD_HAVE_CUDA)
  pd_library(pd_cuda SOURCES card.cpp not_built.cpp PUBLIC pd_device)
  return()
endif()

pd_library(pd_cuda
  SOURCES attention.cpp batch_writer.cpp blas.cpp block_pool.cpp card.cpp cuda.cpp experts.cpp
          forward.cpp host_calls.cpp host_weights.cpp kv_layout.cpp latent_attention.cpp
          layer_input.cpp offload.cpp offloading.cpp packing.cpp pass.cpp products.cpp recurrent.cpp
          resident_experts.cpp resources.cpp runner.cpp streamer.cpp uploader.cpp visits.cpp
          weights.cpp kernels/copy.cu kernels/mailbox.cu kernels/repack.cu
          kernels/chunked_recurrence.cu kernels/convolution.cu kernels/decode_attention.cu
          kernels/elementwise.cu kernels/gpu.cu kernels/latent_attention.cu
          kernels/lookup.cu kernels/matvec.cu kernels/matvec_plan.cpp kernels/packed_matvec.cu kernels/packed_product.cu
          kernels/plain_product.cu
          kernels/prefill_attention.cu kernels/recurrence.cu kernels/routing.cu kernels/sampling.cu
          kernels/tile_plan.cpp kernels/warpgroup_attention.cu
  PUBLIC pd_device
  PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
# Each kernel file has constants of its own, under the same plain names.
set_target_properties(pd_cuda PROPERTIES UNITY_BUILD OFF)
target_compile_definitions(pd_cuda PRIVATE PD_CUDA_LIBRARY_DIR="${CUDAToolkit_LIBRARY_DIR}")
# Kernels call our constexpr helpers. Flushing subnormals makes exp2f a single instruction.
target_compile_options(pd_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;--ftz=true;-Xfatbin=-compress-all>"
  "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${PD_WERROR}>>:--Werror=all-warnings>")
