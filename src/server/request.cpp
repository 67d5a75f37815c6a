#include "server/request.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "server/responses.h"
#include "server/tokens.h"
#include "text/tokenizer/stop_filter.h"

namespace pd::server {
namespace {

// `top_k`, `min_p` and the repeat penalty are not OpenAI's, but are what other servers call them.
GenerateOptions read_options(const Field& body, const CompletionRequest& request) {
  GenerateOptions options;
  const auto read = [&](const char* name, std::optional<float>& option, float most) {
    if (body[name]) option = body[name].number_or(0, 0, most);
  };
  if (!request.chat) options.max_tokens = 16;
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (body[name]) options.max_tokens = body[name].integer(1, INT_MAX);
  }
  read("temperature", options.temperature, 100);
  read("top_p", options.top_p, 1);
  read("min_p", options.min_p, 1);
  read("repetition_penalty", options.repeat_penalty, 100);
  read("repeat_penalty", options.repeat_penalty, 100);
  if (body["top_k"]) options.top_k = std::max<int>(body["top_k"].integer(-1, INT_MAX), 0);
  if (options.top_p == 0) {  // only the likeliest token is left
    options.temperature = 0;
    options.top_p = 1;
  }
  if (body["seed"]) options.seed = body["seed"].integer(INT64_MIN, INT64_MAX);
  if (request.top_logprobs) options.logprobs = std::max(*request.top_logprobs, 1);
  options.ignore_eos = body["ignore_eos"].flag_or(false);
  return options;
}

std::vector<LogitBias> read_biases(const Field& field, int vocab) {
  std::vector<LogitBias> biases;
  if (!field) return biases;
  for (const auto& [key, amount] : field.object().items()) {
    Token id = -1;
    const auto parsed = std::from_chars(key.data(), key.data() + key.size(), id);
    if (parsed.ptr != key.data() + key.size() || id < 0 || id >= vocab) {
      field.refuse(fmt::format("must have token ids below {} as its keys", vocab));
    }
    if (!amount.is_number() || std::abs(amount.get<double>()) > 100) {
      field.refuse("must have numbers from -100 to 100 as its values");
    }
    biases.push_back({id, amount.get<float>()});
  }
  return biases;
}

std::vector<std::string> read_stops(const Field& field) {
  std::vector<std::string> stops;
  const bool single = field && field.json().is_string();
  for (const Field& stop : single ? std::vector{field} : field.elements()) {
    if (!stop.text().empty()) stops.push_back(stop.text());
  }
  const StopFilter checked(stops);
  return stops;
}

std::optional<Grammar> read_response_format(const Field& format) {
  const std::string type = format ? format["type"].text() : "text";
  if (type == "text") return std::nullopt;
  if (type == "json_object") return Grammar::json({{"type", "object"}});
  if (type != "json_schema") format["type"].refuse("must be text, json_object or json_schema");
  const Field schema = format["json_schema"]["schema"];
  try {
    return Grammar::json(schema.json());
  } catch (const UsageError& error) {
    schema.refuse(fmt::format("cannot be used: {}", error.what()));
  }
}

void check_prompts(const CompletionRequest& request, const Llm& llm) {
  if (request.prompts.size() * request.choices_each > kMaxChoices) {
    throw ApiError(400, fmt::format("one request may ask for {} choices in all", kMaxChoices), "n");
  }
  for (const std::vector<Token>& prompt : request.prompts) {
    try {
      check_prompt_length(prompt.size(), llm.context());
    } catch (const Error& error) {
      throw ApiError(400, error.what(), request.chat ? "messages" : "prompt",
                     prompt.empty() ? "" : "context_length_exceeded");
    }
  }
}

}  // namespace

void refuse_unless(const Field& field, std::string_view harmless) {
  if (field && field.json() != OrderedJson::parse(harmless)) {
    field.refuse("is not supported by this server; leave it out");
  }
}

void read_shared_fields(const Field& body, const ServedModel& model, CompletionRequest& request) {
  request.choices_each = body["n"].integer_or(1, 1, kMaxChoices);
  check_prompts(request, model.llm);
  request.stops = read_stops(body["stop"]);
  request.grammar = read_response_format(body["response_format"]);
  request.stream = body["stream"].flag_or(false);
  request.stream_usage = body["stream_options"]["include_usage"].flag_or(false);

  Request& settings = request.settings =
      LlmAccess::request_for(model.llm, read_options(body, request));
  settings.presence_penalty = body["presence_penalty"].number_or(0, -2, 2);
  settings.frequency_penalty = body["frequency_penalty"].number_or(0, -2, 2);
  settings.biases = read_biases(body["logit_bias"], model.engine.model().spec.vocab);
}

CompletionRequest read_completion_request(const Field& body, const ServedModel& model) {
  CompletionRequest request;
  const Field prompt = body["prompt"];
  const bool several =
      prompt.json().is_array() && !prompt.json().empty() && !prompt.json().front().is_number();
  const bool echo = body["echo"].flag_or(false);
  if (several && prompt.json().size() > kMaxChoices) {
    prompt.refuse(fmt::format("may hold {} prompts at most", kMaxChoices));
  }
  for (const Field& one : several ? prompt.elements() : std::vector{prompt}) {
    const bool is_text = !one.json().is_array();
    request.prompts.push_back(is_text ? model.tokenizer.encode(one.text(), true) : one.tokens());
    if (echo) request.echoes.push_back(is_text ? one.text() : spell(one, model));
  }
  if (const Field count = body["logprobs"]) {
    request.top_logprobs = count.integer(0, kMaxTopLogprobs);
    if (echo) body["echo"].refuse("cannot be used with logprobs, which cover only the answer");
  }
  read_shared_fields(body, model, request);
  refuse_unless(body["suffix"], "\"\"");
  refuse_unless(body["best_of"], std::to_string(request.choices_each));
  return request;
}

}  // namespace pd::server
