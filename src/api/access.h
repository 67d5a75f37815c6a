#pragma once

#include <memory>
#include <vector>

#include "engine/engine.h"
#include "pd/llm.h"

// What our own programs need of the public API beyond what it promises.
namespace pd {

struct LlmAccess {
  // With options that LoadOptions lacks, and perhaps with files that have been read already.
  static Llm load(const EngineOptions& options, std::shared_ptr<OpenModel> open = nullptr);

  // What Llm::generate would ask of the engine, but for the prompt. The server adds token masks,
  // and starts several at once.
  static Request request_for(Llm& llm, const GenerateOptions& options);
  static Engine& engine(Llm& llm);
};

// As --weights names them. Throws UsageError.
void choose_weights(const std::string& name, WeightOptions& out);

// What the options leave open stays as in `defaults`, but for the seed, which is then random.
Sampling sampling_of(const GenerateOptions& options, const Sampling& defaults);

// The prompt for the assistant's next turn.
std::vector<Token> encode_chat(const std::vector<Message>& messages, ModelText& model);

}  // namespace pd
