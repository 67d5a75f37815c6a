#include "server/request.h"

#include <charconv>

#include "server/api_error.h"
#include "server/constraint_fields.h"
#include "server/refused_fields.h"
#include "server/tokens.h"

namespace pd::server {
namespace {

constexpr std::size_t kMaxSaltBytes = 1024;
constexpr std::size_t kMaxStopTokens = 256;

// To llama.cpp and LM Studio, -1 is no limit. OpenAI lets a request ask for its echo alone.
void read_length(const Field& body, CompletionRequest& request) {
  std::optional<int>& most = request.settings.options.max_tokens;
  if (!request.is_chat) most = 16;
  for (const char* name : {"n_predict", "max_tokens", "max_completion_tokens"}) {
    const Field field = body[name];
    if (!field) continue;
    const bool echoes = body["echo"].flag_or(false);
    most = field.json() == -1 ? INT_MAX : field.integer(echoes ? 0 : 1, INT_MAX);
  }
  request.settings.ends_with_prompt = most == 0;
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

Prompt read_prompt(const Field& prompt, bool add_special, const ServedModel& model) {
  if (!prompt.json().is_array()) return model.responder->prompt(prompt.text(), add_special);
  model.responder->context().check(prompt.json().size());
  return {.ids = prompt.tokens()};
}

}  // namespace

// `top_k`, `min_p` and the repeat penalty are not OpenAI's, but are what other servers call them.
void read_sampling(const Field& body, const ServedModel& model, GenerateOptions& options) {
  const auto read = [&](const char* name, std::optional<float>& option, float most) {
    if (body[name]) option = body[name].number_or(0, 0, most);
  };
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
  // To vLLM and llama.cpp, -1 is a random seed.
  if (const Field seed = body["seed"]; seed && seed.json() != -1) {
    options.seed = seed.integer(INT64_MIN, INT64_MAX);
  }

  const int window = body["repeat_last_n"].integer_or(-1, -1, INT_MAX);
  if (window == 0) options.repeat_penalty = 1;
  if (window > 0 && window < model.engine().context() &&
      model.responder->sampling(options).repeat_penalty != 1) {
    body["repeat_last_n"].refuse("is not supported: the repeat penalty covers the whole context");
  }
}

std::vector<std::string> read_stops(const Field& field) {
  std::vector<std::string> stops;
  const bool single = field && field.json().is_string();
  for (const Field& stop : single ? std::vector{field} : field.elements(StopFilter::kMaxStops)) {
    if (!stop.text(StopFilter::kMaxStopBytes).empty()) stops.push_back(stop.text());
  }
  return stops;
}

Prompt blaming(const char* field, const std::function<Prompt()>& make) {
  try {
    return make();
  } catch (const Error& error) {
    ApiError refusal = refusal_for(error);
    if (refusal.param.empty()) refusal.param = field;
    throw std::move(refusal);
  }
}

std::vector<Field> one_or_several_prompts(const Field& field, std::size_t most) {
  const OrderedJson& value = field.json();
  const bool several = value.is_array() && !value.empty() && !value.front().is_number();
  return several ? field.elements(most) : std::vector{field};
}

std::string read_cache_salt(const Field& body) {
  return body["cache_salt"] ? body["cache_salt"].text(kMaxSaltBytes) : "";
}

void read_shared_fields(const Field& body, const ServedModel& model, CompletionRequest& request) {
  refuse_unsupported_fields(body);
  request.stream = body["stream"].flag_or(false);
  request.stream_usage = body["stream_options"]["include_usage"].flag_or(false);

  ReplySettings& settings = request.settings;
  settings.choices =
      body["n"].integer_or(body["n_cmpl"].integer_or(1, 1, kMaxChoices), 1, kMaxChoices);
  refuse_unless(body["best_of"], fmt::format("[{}]", settings.choices));
  read_length(body, request);
  read_sampling(body, model, settings.options);
  if (request.top_logprobs) settings.options.logprobs = std::max(*request.top_logprobs, 1);
  settings.options.ignore_eos = body["ignore_eos"].flag_or(false);
  settings.options.stop = read_stops(body["stop"]);
  const int vocab = model.engine().model().spec.vocab;
  for (const Field& id : body["stop_token_ids"].elements(kMaxStopTokens)) {
    settings.stop_tokens.push_back(static_cast<Token>(id.integer(0, vocab - 1)));
  }
  settings.presence_penalty = body["presence_penalty"].number_or(0, -2, 2);
  settings.frequency_penalty = body["frequency_penalty"].number_or(0, -2, 2);
  settings.biases = read_biases(body["logit_bias"], vocab);
  settings.cache_salt = read_cache_salt(body);
}

CompletionRequest read_completion_request(const Field& body, const ServedModel& model) {
  CompletionRequest request;
  const bool echo = body["echo"].flag_or(false);
  if (const Field count = body["logprobs"]) {
    request.top_logprobs = count.integer(0, kMaxTopLogprobs);
    request.settings.scores_prompt = echo;
  }
  read_shared_fields(body, model, request);
  const std::optional<Grammar> constraint = read_constraint(body);

  const std::vector<Field> prompts = one_or_several_prompts(body["prompt"], kMaxChoices);
  if (prompts.size() * request.settings.choices > kMaxChoices) {
    throw ApiError(400, fmt::format("one request may ask for {} choices in all", kMaxChoices), "n");
  }
  for (const Field& one : prompts) {
    Prompt& added = request.prompts.emplace_back(blaming("prompt", [&] {
      return read_prompt(one, body["add_special_tokens"].flag_or(true), model);
    }));
    added.grammar = constraint;
    added.text_is_free = !constraint;
    if (echo) request.echoes.push_back(one.json().is_array() ? spell(one, model) : one.text());
  }
  return request;
}

}  // namespace pd::server
