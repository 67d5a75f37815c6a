#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "device/sampling.h"
#include "engine/options.h"
#include "server/options.h"

namespace pd::cli {

class Console;

// Where a prompt comes from: at most one of the first three.
struct PromptArguments {
  std::optional<std::string> text;
  std::optional<std::string> file;
  std::vector<Token> ids;
  bool raw = false;
  std::optional<std::string> system;
};

// What is not given keeps the model's own setting.
struct SamplingArguments {
  std::optional<float> temperature;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repeat_penalty;
  std::optional<std::uint64_t> seed;

  Sampling applied_to(const Sampling& defaults) const;
};

struct AnswerArguments {
  std::optional<int> max_tokens;
  std::vector<std::string> stops;
  bool ignore_eos = false;
  int logprobs = 0;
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

struct Arguments {
  // Returns the exit status.
  int (*command)(const Arguments&, Console&) = nullptr;
  bool json = false;
  EngineOptions engine;
  PromptArguments prompt;
  SamplingArguments sampling;
  AnswerArguments answer;
  TokenizeArguments tokenize;
  BenchArguments bench;
  server::ServerOptions server;
  std::string export_folder;
};

// Returns nothing after printing the help or the version. Throws UsageError.
std::optional<Arguments> parse_arguments(int argc, char** argv);

}  // namespace pd::cli
