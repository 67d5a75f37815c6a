#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/options.h"
#include "pd/llm.h"
#include "server/options.h"

namespace pd::cli {

class Console;

// Where a prompt comes from: ids, or else any of the text, the files and standard input.
struct PromptArguments {
  std::optional<std::string> text;
  std::vector<std::string> files;
  std::vector<Token> ids;
  bool raw = false;
  std::optional<std::string> system;
};

struct TokenizeArguments {
  bool no_special = false;
  bool chat = false;
};

struct BenchArguments {
  std::vector<int> prompt_lengths = {128, 512};
  int output_tokens = 128;
  int batch = 1;
  int repeat = 3;
  int cached = 0;
};

struct PlanArguments {
  int prompt_tokens = 512;
  int output_tokens = 128;
  int cached = 0;
  bool remeasure = false;
};

struct Arguments {
  // Returns the exit status.
  int (*command)(const Arguments&, Console&) = nullptr;
  bool json = false;
  EngineOptions engine;
  PromptArguments prompt;
  GenerateOptions generate;
  TokenizeArguments tokenize;
  BenchArguments bench;
  PlanArguments plan;
  server::ServerOptions server;
  std::string export_folder;
  std::vector<std::string> models;    // for the commands that take several
  std::optional<std::size_t> memory;  // that `serve` may take on each device
  bool yes = false;
};

// Returns nothing after printing the help or the version. Throws UsageError.
std::optional<Arguments> parse_arguments(int argc, char** argv);

}  // namespace pd::cli
