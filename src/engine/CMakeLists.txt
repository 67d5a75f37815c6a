set(backends cpu)
if(PD_HAVE_CUDA)
  string(APPEND backends ", cuda")
endif()
if(PD_HAVE_MLX)
  string(APPEND backends ", mlx")
endif()
set(version_file ${CMAKE_CURRENT_BINARY_DIR}/version.cpp)
add_custom_target(write_version VERBATIM BYPRODUCTS ${version_file} COMMENT "Checking the commit"
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUT=${version_file}
          -DVERSION=${PROJECT_VERSION} "-DBACKENDS=${backends}, ane, ane-sim, reference, remote"
          -P ${PROJECT_SOURCE_DIR}/cmake/WriteVersion.cmake)

pd_library(pd_engine
  SOURCES backends.cpp
          device_set.cpp devices.cpp downloads.cpp drafters.cpp end_tokens.cpp engine.cpp generation.cpp
          gguf_text.cpp measure.cpp memory_budget.cpp model_text.cpp options.cpp perplexity.cpp
          reply_json.cpp saved_prompts.cpp tokenizer_check.cpp trace_file.cpp trace_log.cpp verify.cpp
          ${version_file}
  PUBLIC pd_chat pd_hub pd_scheduler pd_tokenizer
  PRIVATE pd_ane pd_coreml pd_cpu pd_cuda pd_mlx pd_reference pd_remote PkgConfig::xxhash)
