#include "server/embeddings.h"

#include <fmt/ranges.h>

#include <nlohmann/json.hpp>

#include "conversation/embedder.h"
#include "server/api_error.h"
#include "server/refused_fields.h"
#include "server/request.h"

namespace pd::server {
namespace {

constexpr std::size_t kMaxEmbeddedTexts = 2048;  // as at OpenAI

std::vector<Token> read_embedded_text(const Field& input, const Embedder& embedder,
                                      const ServedModel& model) {
  const bool has_ids = input && input.json().is_array();
  if (has_ids ? input.json().empty() : input.text().empty()) input.refuse("cannot be empty");
  return blaming(
             "input",
             [&] {
               Prompt prompt = {.ids = has_ids ? input.tokens() : embedder.tokens(input.text())};
               embedder.check_length(prompt.ids.size());
               model.engine().check_tokens(prompt.ids);
               return prompt;
             })
      .ids;
}

std::string vector_json(const std::vector<float>& vector, bool as_base64) {
  if (!as_base64) return fmt::format("[{}]", fmt::join(vector, ","));
  const auto* bytes = reinterpret_cast<const char*>(vector.data());
  return fmt::format("\"{}\"", base64({bytes, vector.size() * sizeof(float)}));
}

}  // namespace

EmbeddingRequest read_embedding_request(const Field& body, const ServedModel& model) {
  const Embedder embedder(*model.responder);
  // What vLLM and llama.cpp would do with these changes the vectors.
  for (const char* name : {"truncate_prompt_tokens", "normalize", "use_activation",
                           "embd_normalize", "embed_dtype", "messages"}) {
    refuse_unless(body[name]);
  }
  refuse_unless(body["add_special_tokens"], "[true]");
  refuse_unless(body["encoding_format"], R"(["float", "base64"])");
  EmbeddingRequest request = {
      .dimensions = body["dimensions"].integer_or(embedder.dimensions(), 1, embedder.dimensions()),
      .base64 = body["encoding_format"] && body["encoding_format"].text() == "base64"};
  for (const Field& one : one_or_several_prompts(body["input"], kMaxEmbeddedTexts))
    request.texts.push_back(read_embedded_text(one, embedder, model));
  return request;
}

std::string embed(const EmbeddingRequest& request, const ServedModel& model, Metrics& metrics,
                  LogEntry& log, const std::function<bool()>& abandoned) {
  std::size_t tokens = 0;
  for (const std::vector<Token>& text : request.texts) tokens += text.size();
  log.add(fmt::format("{} tokens in, {} vectors out", tokens, request.texts.size()));

  // Written as text, since millions of numbers would take several times the room as JSON values.
  std::string body = fmt::format(
      R"({{"object":"list","model":{0},"usage":{{"prompt_tokens":{1},"total_tokens":{1}}},"data":[)",
      json_text(model.name), tokens);
  int index = 0;
  const auto take = [&](const std::vector<float>& vector, const Answer& answer) {
    metrics.count(answer);
    log.add_fallbacks(answer.outcome);
    body += fmt::format(R"({}{{"object":"embedding","index":{},"embedding":{}}})",
                        index > 0 ? "," : "", index, vector_json(vector, request.base64));
    ++index;
  };
  try {
    Embedder(*model.responder).embed(request.texts, request.dimensions, take, [&] {
      if (abandoned()) throw ApiError(503, "the server stopped before the answer was complete");
    });
  } catch (const Error& error) {
    const ApiError refusal = refusal_for(error);
    throw refusal.status == 400 ? ApiError(500, error.what()) : refusal;
  }
  return body += "]}";
}

}  // namespace pd::server
