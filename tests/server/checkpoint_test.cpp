// What a chat reads again, on models that cannot go back to just any position.

#include "conversation/responder.h"
#include "server/served.h"

namespace pd::test {
namespace {

// Reasoning is shown only after the user's last message, so each new one rewrites earlier answers.
constexpr const char* kDropsReasoning = R"(
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}[{{ m.role }}]
  {%- if m.role == 'assistant' and loop.index0 > last.user %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {{- m.content }}[end]
{%- endfor %}
{%- if add_generation_prompt %}[assistant]<think>{% endif %})";

std::string words(int seed, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += static_cast<char>('a' + random_bits(seed, i) % 26);
  return text;
}

// A model's name, and whether another machine reads its prompts.
class Checkpoints : public testing::TestWithParam<std::tuple<const char*, bool>> {
 protected:
  Checkpoints() {
    folder_.write("template.jinja", kDropsReasoning);
    EngineOptions options = model_.options();
    options.prefill = options.decode = "reference";
    options.chat_template = folder_.path() / "template.jinja";
    alone_ = std::make_unique<Responder>(options);
    if (std::get<1>(GetParam())) {
      worker_.emplace(
          [](EngineOptions& engine, auto&) { engine.prefill = engine.decode = "reference"; },
          config_);
      options.prefill = fmt::format("http://127.0.0.1:{}", worker_->port());
    }
    responder_ = std::make_unique<Responder>(options);
  }

  // Answers the chat, which may read again only a page more than follows its first new token.
  void ask(const Chat& chat) {
    const double before = worker_ ? worker_->metric("pd_computed_tokens_total") : 0;
    last_ = responder_->reply(responder_->prompt(chat), kOptions);
    ASSERT_THAT(last_.notes, testing::IsEmpty());
    const std::vector<Token>& prompt = last_.prompt_ids;
    int unchanged = 0;
    for (const std::vector<Token>& text : texts_) {
      unchanged = std::max(unchanged, common_length(text, prompt));
    }
    EXPECT_GE(last_.plan.front().device == kCache ? last_.plan.front().end : 0, unchanged - 64);
    if (worker_) {
      EXPECT_LE(worker_->metric("pd_computed_tokens_total") - before,
                prompt.size() - unchanged + 64);
    }
    std::vector<Token>& text = texts_.emplace_back(prompt);
    text.insert(text.end(), last_.output_ids.begin(), last_.output_ids.end());
  }

  void expect_last_as_alone(const Chat& chat) {
    EXPECT_EQ(last_.output_ids, alone_->reply(alone_->prompt(chat), kOptions).output_ids);
  }

 private:
  inline static const GenerateOptions kOptions = [] {
    GenerateOptions options;
    options.max_tokens = 40;
    options.temperature = 1;
    options.seed = 1;
    return options;
  }();

  TempDir folder_;
  Json config_ = stateful_config(std::get<0>(GetParam()));
  ByteModel model_{config_};
  std::optional<Served> worker_;
  std::unique_ptr<Responder> alone_, responder_;
  std::vector<std::vector<Token>> texts_;
  pd::Reply last_;
};

TEST_P(Checkpoints, TwentyTurnsARetryAnEditAndANewConversation) {
  const Turn system = {"system", words(0, 400)};
  Chat chat = {{system}};
  for (int turn = 1; turn <= 20; ++turn) {
    SCOPED_TRACE(turn);
    if (turn > 1) chat.turns.push_back({"assistant", words(-turn, 3 * turn), {}, "Let me see."});
    chat.turns.push_back({"user", words(turn, turn % 4 == 0 ? 100 : turn)});
    ask(chat);
  }
  expect_last_as_alone(chat);
  ask(chat);
  chat.turns.back().content = "On second thoughts";
  ask(chat);
  chat = {{system, {"user", "Something else"}}};
  ask(chat);
  expect_last_as_alone(chat);
}

TEST_P(Checkpoints, AUsersMessageAfterAToolLoopGoesOnFromBeforeTheLoop) {
  Chat chat = {{{"user", words(0, 300)}}};
  for (int call = 1; call <= 4; ++call) {
    ask(chat);
    chat.turns.push_back({"assistant", words(call, 30), {}, words(-call, 60)});
    chat.turns.push_back({"tool", words(10 + call, 100)});
  }
  chat.turns.back().role = "user";
  ask(chat);
  expect_last_as_alone(chat);
}

INSTANTIATE_TEST_SUITE_P(All, Checkpoints,
                         testing::Combine(testing::ValuesIn(kStatefulModels), testing::Bool()),
                         [](const auto& test) {
                           return std::string(std::get<0>(test.param)) +
                                  (std::get<1>(test.param) ? "_with_a_worker" : "");
                         });

}  // namespace
}  // namespace pd::test
