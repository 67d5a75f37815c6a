add_executable(pd-engine
  arguments.cpp bench.cpp chat.cpp chat_input.cpp console.cpp conversation.cpp doctor.cpp export.cpp
  input.cpp inspect.cpp keyboard.cpp line_editor.cpp main.cpp models.cpp perplexity.cpp plan.cpp
  prompt.cpp report.cpp run.cpp serve.cpp split_report.cpp suggest.cpp terminal_mode.cpp)
target_link_libraries(pd-engine
  PRIVATE pd_coreml pd_server CLI11::CLI11 indicators::indicators PkgConfig::libedit spdlog::spdlog)
# CLI11 is slow to optimise. A release still must: the linker keeps one copy of each inline function,
# and this file's std::string would serve the whole program.
if(PD_SANITIZE)
  set_source_files_properties(arguments.cpp PROPERTIES COMPILE_OPTIONS -O0)
endif()
add_dependencies(pd-engine pd-ane-probe)
pd_share_core_ml_cache(pd-engine)
