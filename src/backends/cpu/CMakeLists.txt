pd_library(pd_cpu
  SOURCES cpu.cpp forward.cpp kernels.cpp kv_layout.cpp panels.cpp projector.cpp weights.cpp
  PUBLIC pd_device
  PRIVATE hwy::hwy)
# Sanitizer builds keep their checks, but would crawl with the register tiles left in memory.
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS -O2)
