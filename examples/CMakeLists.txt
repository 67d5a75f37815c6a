# cmake -S examples -B examples-build -DCMAKE_PREFIX_PATH=WHERE_PD_ENGINE_IS
cmake_minimum_required(VERSION 3.19)
project(pd-engine-examples C CXX)

find_package(pd-engine REQUIRED)

add_executable(chat chat.cpp)
target_compile_features(chat PRIVATE cxx_std_20)
target_link_libraries(chat PRIVATE pd::pd)

add_executable(complete complete.c)
target_link_libraries(complete PRIVATE pd::pd)
