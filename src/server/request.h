#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/fields.h"
#include "server/served_model.h"

// From request bodies to prompts and settings. All of these throw Error for a request that
// cannot be honoured.
namespace pd::server {

inline constexpr int kMaxChoices = 64;  // `n` times the prompts
inline constexpr int kMaxTopLogprobs = 20;

struct CompletionRequest {
  bool is_chat = false;
  std::vector<Prompt> prompts;
  ReplySettings settings;
  std::optional<int> top_logprobs;  // none if no log-probabilities are wanted
  bool stream = false;
  bool stream_usage = false;
  std::vector<std::string> echoes;  // with `echo`, each prompt's text
};

CompletionRequest read_completion_request(const Field& body, const ServedModel& model);
CompletionRequest read_chat_request(const Field& body, const ServedModel& model);

// The body's messages, tools and template variables.
Chat read_chat(const Field& body, const ServedModel& model);

// The fields that both kinds share. `request` says its kind and its log-probabilities already.
void read_shared_fields(const Field& body, const ServedModel& model, CompletionRequest& request);

void read_sampling(const Field& body, const ServedModel& model, GenerateOptions& options);
std::vector<std::string> read_stops(const Field& field);
// Each prompt is a text or a list of token ids.
std::vector<Field> one_or_several_prompts(const Field& field, std::size_t most);
std::string read_cache_salt(const Field& body);

// Gives what `make` does, and names `field` in an error that names no other.
Prompt blaming(const char* field, const std::function<Prompt()>& make);

}  // namespace pd::server
