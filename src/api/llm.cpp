#include "pd/llm.h"

#include <mutex>
#include <nlohmann/json.hpp>
#include <random>

#include "api/access.h"
#include "base/error.h"
#include "engine/account.h"

namespace pd {

struct Llm::State {
  std::unique_ptr<Engine> engine;
  std::mutex text_mutex;  // the tokenizer and the template are read when first needed

  Request request_for(const GenerateOptions& options) {
    if (options.logprobs < 0) fail<UsageError>("logprobs cannot be negative");
    const std::lock_guard lock(text_mutex);
    Request request = engine->default_request();
    request.max_tokens = options.max_tokens.value_or(request.max_tokens);
    request.sampling = sampling_of(options, request.sampling);
    request.logprobs = options.logprobs;
    request.keep_kv = true;
    if (options.ignore_eos) request.eos.clear();
    return request;
  }

  Reply reply_to(std::vector<Token> prompt, bool continues_text, const GenerateOptions& options) {
    TextOptions text = {.continues_text = continues_text,
                        .stops = options.stop,
                        .on_text = options.on_text,
                        .interrupted = options.cancelled};
    if (const std::lock_guard lock(text_mutex);
        engine->text().has_tokenizer() || !options.stop.empty()) {
      text.tokenizer = &engine->text().tokenizer();
    }
    Request request = request_for(options);
    request.prompt = prompt;
    const std::uint64_t seed = request.sampling.seed;

    Reply reply = make_reply(engine->start(std::move(request))->wait(text), *engine);
    reply.prompt_ids = std::move(prompt);
    reply.seed = seed;
    return reply;
  }
};

namespace {

EngineOptions engine_options(const std::string& model, const LoadOptions& options) {
  if (options.context < 0 || options.threads < 0 || options.threads > 1024) {
    fail<UsageError>("context and threads cannot be negative, and threads go up to 1024");
  }
  EngineOptions result = {.model = model,
                          .prefill = options.prefill,
                          .decode = options.decode,
                          .weights = {.random = options.random_weights},
                          .context = options.context,
                          .threads = options.threads,
                          .chat_template = options.chat_template,
                          .peers = options.peers};
  choose_weights(options.weights, result.weights);
  result.remote.key = options.peer_key;
  result.remote.allow_coarser = options.allow_coarser_peer;
  if (options.on_warning) result.core_ml.reports.warn = result.warn = options.on_warning;
  return result;
}

}  // namespace

Llm::Llm(const std::string& model, const LoadOptions& options)
    : Llm(LlmAccess::load(engine_options(model, options))) {}
Llm::Llm(std::unique_ptr<State> state) : state_(std::move(state)) {}
Llm::~Llm() = default;
Llm::Llm(Llm&&) noexcept = default;
Llm& Llm::operator=(Llm&&) noexcept = default;

int Llm::context() const noexcept { return state_->engine->context(); }

Reply Llm::chat(const std::vector<Message>& messages, const GenerateOptions& options) {
  std::unique_lock lock(state_->text_mutex);
  std::vector<Token> prompt = encode_chat(messages, state_->engine->text());
  lock.unlock();
  return state_->reply_to(std::move(prompt), false, options);
}

Reply Llm::generate(std::string_view prompt, const GenerateOptions& options) {
  std::unique_lock lock(state_->text_mutex);
  const Tokenizer& tokenizer = state_->engine->text().tokenizer();
  lock.unlock();
  return state_->reply_to(tokenizer.encode(prompt, true), true, options);
}

Reply Llm::generate_from_ids(const std::vector<std::int32_t>& prompt,
                             const GenerateOptions& options) {
  return state_->reply_to(prompt, true, options);
}

Llm LlmAccess::load(const EngineOptions& options, std::shared_ptr<OpenModel> open) {
  auto state = std::make_unique<Llm::State>();
  if (!open) open = std::make_shared<OpenModel>(options);
  state->engine = std::make_unique<Engine>(std::move(open), options);
  return Llm(std::move(state));
}

Engine& LlmAccess::engine(Llm& llm) { return *llm.state_->engine; }

Request LlmAccess::request_for(Llm& llm, const GenerateOptions& options) {
  return llm.state_->request_for(options);
}

void choose_weights(const std::string& name, WeightOptions& out) {
  for (const DType type : {DType::kF32, DType::kF16, DType::kBF16}) {
    if (name == name_of(type)) out.type = type;
  }
  out.bits = name == "q8" ? 8 : name == "q4" ? 4 : 0;
  if (name != "auto" && !out.type && out.bits == 0) {
    fail<UsageError>("--weights {} is not supported; use auto, f32, f16, bf16, q8 or q4", name);
  }
}

Sampling sampling_of(const GenerateOptions& options, const Sampling& defaults) {
  return {.repeat_penalty = options.repeat_penalty.value_or(defaults.repeat_penalty),
          .temperature = options.temperature.value_or(defaults.temperature),
          .top_k = options.top_k.value_or(defaults.top_k),
          .top_p = options.top_p.value_or(defaults.top_p),
          .min_p = options.min_p.value_or(defaults.min_p),
          .seed = options.seed ? *options.seed : std::random_device()()};
}

std::vector<Token> encode_chat(const std::vector<Message>& messages, ModelText& model) {
  if (messages.empty()) fail<UsageError>("a conversation needs at least one message");
  OrderedJson conversation = OrderedJson::array();
  for (const auto& [role, content] : messages) {
    conversation.push_back({{"role", role}, {"content", content}});
  }
  return model.tokenizer().encode(model.render(conversation), false);
}

}  // namespace pd
