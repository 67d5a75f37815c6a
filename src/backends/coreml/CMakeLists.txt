pd_library(pd_coreml
  SOURCES cache.cpp chunk.cpp coreml.cpp driver.cpp export.cpp group_pass.cpp layout.cpp
          staging.cpp
          graph/attention.cpp graph/graph.cpp graph/palette.cpp graph/parts.cpp graph/recurrent.cpp
          graph/weight.cpp
          package/builder.cpp package/decode.cpp package/encode.cpp package/program.cpp
          package/protobuf.cpp package/reader.cpp package/writer.cpp
          sim/arithmetic.cpp sim/kernels.cpp sim/movement.cpp sim/parameters.cpp sim/products.cpp
          sim/simulator.cpp
  PUBLIC pd_device
  PRIVATE hwy::hwy PkgConfig::xxhash)
# Sanitizer builds keep their checks, but would crawl with the register tiles left in memory.
set_source_files_properties(sim/kernels.cpp PROPERTIES COMPILE_OPTIONS -O2)

add_subdirectory(ane)
