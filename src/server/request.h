#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/fields.h"
#include "server/served_model.h"
#include "text/reply/reply.h"

// From OpenAI's request bodies to what the engine runs. All of these throw Error for a request
// that cannot be honoured.
namespace pd::server {

inline constexpr int kMaxChoices = 64;  // `n` times the prompts
inline constexpr int kMaxTopLogprobs = 20;

struct CompletionRequest {
  std::vector<std::vector<Token>> prompts;
  int choices_each = 1;
  Request settings;  // all but the prompt and the guide
  std::optional<Grammar> grammar;
  std::vector<std::string> stops;
  std::optional<int> top_logprobs;  // none if no log-probabilities are wanted
  bool stream = false;
  bool stream_usage = false;

  std::optional<ReplyFormat> chat;  // none for a plain completion
  std::vector<std::string> echoes;  // with `echo`, each prompt's text
};

CompletionRequest read_completion_request(const Field& body, const ServedModel& model);
CompletionRequest read_chat_request(const Field& body, const ServedModel& model);

// The prompt that the body's messages and tools come to.
std::string render_chat(const Field& body, const ServedModel& model);

// The fields that both kinds share, for a request that has its prompts.
void read_shared_fields(const Field& body, const ServedModel& model, CompletionRequest& request);

// For a standard field that we cannot honour. Its `harmless` value, given as JSON, is accepted.
void refuse_unless(const Field& field, std::string_view harmless = "null");

}  // namespace pd::server
