# cpu_vs_llama_cpp.py compiles this itself, on the machine that it measures. The target is for lint.
add_executable(cpu_ceilings EXCLUDE_FROM_ALL cpu_ceilings.cpp)

add_executable(draft_steps EXCLUDE_FROM_ALL draft_steps.cpp)
target_link_libraries(draft_steps PRIVATE pd_engine)

add_executable(expert_hits EXCLUDE_FROM_ALL expert_hits.cpp)
target_link_libraries(expert_hits PRIVATE pd_device)

if(PD_HAVE_CUDA)
  add_executable(gpu_read_ceiling EXCLUDE_FROM_ALL gpu_read_ceiling.cu)
  target_link_libraries(gpu_read_ceiling PRIVATE pd_cuda)
endif()
