#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "conversation/prompter.h"
#include "conversation/reply_stream.h"
#include "engine/engine.h"
#include "pd/llm.h"

namespace pd {

// How prompts are answered.
struct ReplySettings {
  GenerateOptions options;  // but for its callbacks
  int choices = 1;          // for each prompt
  std::vector<Token> stop_tokens;
  std::vector<LogitBias> biases;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::string cache_salt;
  bool scores_prompt = false;     // as in Request
  bool ends_with_prompt = false;  // as in ReplyRules
  std::optional<Handover> handover;
  std::function<void(int tokens)> on_prefill;  // as in Request
};

// What the options leave open stays as in `defaults`, but for the seed, which is then random.
Sampling sampling_of(const GenerateOptions& options, const Sampling& defaults);

// A loaded model that answers prompts. The terminal, the library and each HTTP protocol translate
// to and from this, so they all behave alike. Any thread may call it, and its functions throw
// Error.
class Responder {
 public:
  explicit Responder(const EngineOptions& options);
  // With files that have been read already. A prompter must be the model's.
  Responder(const std::shared_ptr<OpenModel>& open, const EngineOptions& options);
  Responder(std::shared_ptr<OpenModel> open, Prompter prompter, const EngineOptions& options);

  const Prompter& prompter() const { return prompter_; }
  const ContextLimit& context() const { return context_; }
  Engine& engine() { return engine_; }

  // As the prompter's, within this context, and with branch points if the model needs them.
  Prompt prompt(const Chat& chat) const;
  Prompt prompt(std::string text, bool add_special) const {
    return prompter_.prompt(std::move(text), add_special, context_);
  }

  // With the model's own settings for what the options leave open.
  Sampling sampling(const GenerateOptions& options) const {
    return sampling_of(options, defaults_.sampling);
  }

  // Starts each prompt's choices in turn. They must not outlive this. Throws Busy if the queue has
  // no room for them now, and TooManyChoices if it never will.
  std::vector<std::unique_ptr<ReplyStream>> start(std::span<const Prompt> prompts,
                                                  const ReplySettings& settings);
  // Waits for one answer, and calls the options' callbacks meanwhile.
  Reply reply(Prompt prompt, const GenerateOptions& options);
  // How an answer came about, without its text.
  Reply report(const Prompt& prompt, const Answer& answer) const;

  // Why no request can be answered now, or "". A device that has failed is tried again.
  std::string trouble();

 private:
  ReplyRules rules_for(const Prompt& prompt, const ReplySettings& settings) const;
  std::shared_ptr<const TokenIndex> token_index();

  Prompter prompter_;
  Engine engine_;
  ContextLimit context_;
  Request defaults_;
  Retention retention_;

  std::mutex index_mutex_;
  std::shared_ptr<const TokenIndex> index_;  // made when first needed
};

class TooManyChoices : public Error {
 public:
  using Error::Error;
};

}  // namespace pd
