#include "conversation/responder.h"

#include <algorithm>
#include <random>

#include "conversation/branch_points.h"
#include "engine/reply_json.h"

namespace pd {
namespace {

using namespace std::chrono_literals;

class GrammarGuide final : public TokenGuide {
 public:
  explicit GrammarGuide(Matcher matcher) : matcher_(std::move(matcher)) {}

  std::vector<std::uint32_t> allowed() override { return matcher_.allowed(); }
  void accept(Token token) override { matcher_.accept(token); }
  std::shared_ptr<TokenGuide> clone() const override {
    return std::make_shared<GrammarGuide>(matcher_);
  }
  std::vector<Token> forced() override { return matcher_.forced(); }

 private:
  Matcher matcher_;
};

Request request_for(const ReplySettings& settings, const Request& defaults) {
  static std::atomic<std::uint64_t> groups = 0;
  const GenerateOptions& options = settings.options;
  if (options.logprobs < 0) fail<UsageError>("logprobs cannot be negative");
  std::vector<LogitBias> biases = defaults.biases;
  biases.insert(biases.end(), settings.biases.begin(), settings.biases.end());
  return {.max_tokens = settings.ends_with_prompt ? 1 : options.max_tokens.value_or(INT_MAX),
          .sampling = sampling_of(options, defaults.sampling),
          .logprobs = options.logprobs,
          .keep_kv = true,
          .cache_salt = settings.cache_salt,
          .group = ++groups,
          .scores_prompt = settings.scores_prompt,
          .on_prefill = settings.on_prefill,
          .biases = std::move(biases),
          .presence_penalty = settings.presence_penalty,
          .frequency_penalty = settings.frequency_penalty,
          .handover = settings.handover};
}

}  // namespace

Sampling sampling_of(const GenerateOptions& options, const Sampling& defaults) {
  return {.repeat_penalty = options.repeat_penalty.value_or(defaults.repeat_penalty),
          .temperature = options.temperature.value_or(defaults.temperature),
          .top_k = options.top_k.value_or(defaults.top_k),
          .top_p = options.top_p.value_or(defaults.top_p),
          .min_p = options.min_p.value_or(defaults.min_p),
          .seed = options.seed ? *options.seed : std::random_device()()};
}

Responder::Responder(const EngineOptions& options)
    : Responder(std::make_shared<OpenModel>(options), options) {}

Responder::Responder(const std::shared_ptr<OpenModel>& open, const EngineOptions& options)
    : Responder(open, Prompter(open->text, open->config.generation.eos), options) {}

Responder::Responder(std::shared_ptr<OpenModel> open, Prompter prompter,
                     const EngineOptions& options)
    : prompter_(std::move(prompter)),
      engine_(std::move(open), options),
      context_(engine_.model().spec, options, engine_.context()),
      defaults_(engine_.default_request()),
      retention_(engine_.model().spec) {}

Prompt Responder::prompt(const Chat& chat) const {
  require_head(engine_.model().spec);
  Prompt prompt = prompter_.prompt(chat, context_);
  if (!retention_.keeps_all(static_cast<int>(prompt.ids.size()))) {
    prompt.branch_points = find_branch_points(prompter_, chat, prompt.ids);
  }
  return prompt;
}

std::shared_ptr<const TokenIndex> Responder::token_index() {
  const std::lock_guard lock(index_mutex_);
  if (!index_) {
    index_ = std::make_shared<TokenIndex>(prompter_.tokenizer(), engine_.model().spec.vocab,
                                          defaults_.eos, prompter_.markup_tokens());
  }
  return index_;
}

ReplyRules Responder::rules_for(const Prompt& prompt, const ReplySettings& settings) const {
  const std::vector<std::string>& stops = settings.options.stop;
  ReplyRules rules = {.format = prompt.format,
                      .stops = StopFilter(stops),
                      .ends_with_prompt = settings.ends_with_prompt};
  if (prompt.grammar && !prompt.grammar->is_exact()) rules.to_check = prompt.grammar;
  // Nothing may follow a complete text.
  if (!settings.options.ignore_eos || prompt.grammar) rules.end_tokens = defaults_.eos;
  if (prompter_.has_tokenizer()) {
    const Tokenizer& tokenizer = prompter_.tokenizer();
    rules.detokenizer.emplace(tokenizer, prompt.continues_text,
                              prompt.format ? prompter_.markup_tokens() : std::vector<Token>());
  }
  // What a stop cut out of a constrained answer would look complete.
  if (!prompt.text_is_free) {
    rules.stops = StopFilter({});
    return rules;
  }
  std::ranges::copy(settings.stop_tokens, std::back_inserter(rules.end_tokens));
  if (rules.format) rules.format->eager_spaces = !stops.empty();
  for (const std::string& stop : stops) {
    const Tokenizer& tokenizer = prompter_.tokenizer();
    for (const Token token : tokenizer.encode(stop, false)) {
      if (!prompter_.is_control(token)) continue;
      std::string text = tokenizer.token_bytes(token, true);
      if (text == stop) {
        rules.end_tokens.push_back(token);
      } else if (rules.detokenizer->hides(token)) {
        rules.hidden.emplace(token, std::move(text));
      }
    }
  }
  return rules;
}

std::vector<std::unique_ptr<ReplyStream>> Responder::start(std::span<const Prompt> prompts,
                                                           const ReplySettings& settings) {
  require_head(engine_.model().spec);
  if (const auto most = engine_.scheduler().max_requests();
      std::ssize(prompts) * settings.choices > most) {
    fail<TooManyChoices>("--parallel and --queue leave room for {} choices in all; ask for fewer",
                         most);
  }
  for (const Prompt& prompt : prompts) context_.check(prompt.ids.size());
  Request request = request_for(settings, defaults_);
  const std::uint64_t seed = request.sampling.seed;
  std::vector<std::unique_ptr<ReplyStream>> streams;
  for (const Prompt& prompt : prompts) {
    const ReplyRules rules = rules_for(prompt, settings);
    request.prompt = prompt.ids;
    request.checkpoint_hints = prompt.branch_points;
    request.eos = rules.end_tokens;
    std::optional<Matcher> matcher;
    if (prompt.grammar) matcher.emplace(*prompt.grammar, token_index());
    for (int choice = 0; choice < settings.choices; ++choice) {
      request.sampling.seed = choice == 0 ? seed : random_bits(seed, choice);
      request.guide = matcher ? std::make_shared<GrammarGuide>(*matcher) : nullptr;
      streams.push_back(std::make_unique<ReplyStream>(engine_.start(request), rules));
    }
  }
  return streams;
}

Reply Responder::reply(Prompt prompt, const GenerateOptions& options) {
  if (prompt.format) prompt.format->gives_markup = true;
  const auto read = std::make_shared<std::atomic<int>>(0);
  ReplySettings settings = {.options = options, .on_prefill = [read](int done) { *read = done; }};
  settings.options.seed = sampling_of(options, {}).seed;
  const std::unique_ptr<ReplyStream> stream = std::move(start({&prompt, 1}, settings).front());

  std::string text, reasoning, content;
  for (bool has_begun = false;;) {
    if (options.cancelled && options.cancelled()) stream->cancel();
    if (options.on_prefill && !has_begun)
      options.on_prefill(*read, static_cast<int>(prompt.ids.size()));
    for (const ReplyEvent& event : stream->poll(50ms)) {
      has_begun = true;
      if (const auto* delta = std::get_if<ReplyDelta>(&event)) {
        text += delta->text;
        if (delta->kind == ReplyDelta::Kind::kReasoning) reasoning += delta->text;
        if (delta->kind == ReplyDelta::Kind::kContent) content += delta->text;
        if (options.on_text) options.on_text(delta->text);
      } else if (const auto* end = std::get_if<ReplyEnd>(&event)) {
        Reply reply = report(prompt, end->answer);
        reply.text = std::move(text);
        reply.reasoning = std::move(reasoning);
        reply.content = std::move(content);
        reply.prompt_ids = std::move(prompt.ids);
        reply.seed = *settings.options.seed;
        return reply;
      } else if (options.cancelled && options.cancelled()) {
        stream->cancel();
      }
    }
  }
}

Reply Responder::report(const Prompt& prompt, const Answer& answer) const {
  Reply reply = make_reply(answer, engine_);
  reply.notes.insert(reply.notes.begin(), prompt.notes.begin(), prompt.notes.end());
  return reply;
}

std::string Responder::trouble() {
  constexpr auto kTrialTime = 1s;
  try {
    engine_.model().check_files();
    if (engine_.scheduler().decoder_fault().empty()) return "";
    const std::unique_ptr<Generation> trial = engine_.start({.prompt = {0}, .max_tokens = 1});
    const auto deadline = Clock::now() + kTrialTime;
    while (!trial->poll({}, 50ms) && Clock::now() < deadline) continue;
  } catch (const Error& error) {
    return error.what();
  }
  return engine_.scheduler().decoder_fault();
}

}  // namespace pd
