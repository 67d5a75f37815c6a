if(PD_HAVE_CUDA)
  add_executable(gpu_read_ceiling EXCLUDE_FROM_ALL gpu_read_ceiling.cu)
  target_link_libraries(gpu_read_ceiling PRIVATE pd_cuda)
endif()
