#include <cstring>
#include <future>

#include "base/files.h"
#include "pd/c.h"
#include "pd/llm.h"
#include "support/support.h"

namespace pd {
namespace {

using testing::HasSubstr;

class Library : public testing::Test {
 protected:
  // 256 tokens, so that each is a byte.
  Library() {
    dir.write("config.json", read_file(test::fixture("families/wide/config.json")));
    dir.write("chat_template.jinja",
              "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:");
  }

  Llm load() const {
    return Llm(model, {.prefill = "cpu:0", .decode = "cpu:1", .random_weights = true});
  }

  test::TempDir dir;
  const std::string model = dir.path();
  GenerateOptions options = {.max_tokens = 20, .temperature = 1, .seed = 7, .ignore_eos = true};
};

TEST_F(Library, StreamsAndAccountsForAConversation) {
  Llm llm = load();
  std::string streamed;
  options.on_text = [&](std::string_view piece) { streamed += piece; };
  const Reply reply = llm.chat({{"user", "hi"}}, options);
  EXPECT_EQ(streamed, reply.text);
  EXPECT_EQ(reply.end, Reply::End::kLength);
  ASSERT_EQ(reply.plan.size(), 2);
  EXPECT_EQ(reply.plan[0].device, "cpu:0");
  EXPECT_LE(reply.plan[0].end_ms, reply.plan[1].start_ms);
  EXPECT_LE(reply.plan[1].end_ms, reply.timings.ttft_ms);

  const Reply again = llm.generate("u:hi;a:", options);
  EXPECT_EQ(again.output_ids, reply.output_ids);
  EXPECT_EQ(again.plan[0].device, "cache");
}

TEST_F(Library, ThreadsShareOneModel) {
  Llm llm(model, {.prefill = "reference", .decode = "reference", .random_weights = true});
  const auto ask = [&] { return llm.chat({{"user", "hi"}}, options).text; };
  std::array others = {std::async(std::launch::async, ask), std::async(std::launch::async, ask)};
  const std::string ours = ask();
  for (std::future<std::string>& other : others) EXPECT_EQ(other.get(), ours);
}

TEST_F(Library, StaysUsableAfterACancelAThrowingCallbackAndBadInput) {
  Llm llm(model, {.decode = "cpu", .context = 100'000, .random_weights = true});
  GenerateOptions endless = {.ignore_eos = true, .cancelled = [] { return true; }};
  EXPECT_EQ(llm.generate("a", endless).end, Reply::End::kCancelled);
  endless.cancelled = []() -> bool { throw std::logic_error("ours"); };
  EXPECT_THROW(llm.generate("a", endless), std::logic_error);
  EXPECT_THROW(llm.generate("a", {.top_p = 2}), UsageError);
  EXPECT_THROW(llm.chat({}), UsageError);
  EXPECT_THAT(test::error_of([&] { llm.generate_from_ids({999}); }), HasSubstr("999"));
  EXPECT_EQ(llm.generate("a", options).output_ids.size(), 20);
  EXPECT_THROW(Llm(model, {.weights = "q3"}), UsageError);
}

TEST_F(Library, CGivesWhatCppDoes) {
  const pd_load_options loading = {
      .size = sizeof loading, .prefill = "cpu:0", .decode = "cpu:1", .random_weights = 1};
  const std::unique_ptr<pd_llm, decltype(&pd_unload)> llm(pd_load(model.c_str(), &loading, nullptr),
                                                          pd_unload);
  ASSERT_TRUE(llm);
  std::string streamed;
  const pd_generate_options generating = {
      .size = sizeof generating,
      .max_tokens = 20,
      .ignore_eos = 1,
      .temperature = &*options.temperature,
      .seed = &*options.seed,
      .on_text = [](void* user, const char* piece,
                    size_t length) { static_cast<std::string*>(user)->append(piece, length); },
      .user = &streamed};
  const pd_message message = {"user", "hi"};
  pd_reply* reply = pd_chat(llm.get(), &message, 1, &generating, nullptr);
  ASSERT_TRUE(reply);
  size_t length = 0;
  const char* text = pd_reply_text(reply, &length);
  EXPECT_EQ(std::string(text, length), load().chat({{"user", "hi"}}, options).text);
  EXPECT_EQ(std::string(text, length), streamed);
  EXPECT_STREQ(pd_reply_finish_reason(reply), "length");
  EXPECT_THAT(pd_reply_json(reply), HasSubstr(R"("decode_device":"cpu:1")"));
  EXPECT_GT(pd_reply_ttft_ms(reply) * pd_reply_decode_tok_s(reply), 0);
  pd_reply_free(reply);
  EXPECT_STREQ(pd_version(), version());
}

TEST_F(Library, COptionsMayBeOlderOrNewerThanTheLibrary) {
  const auto refusal = [&](const pd_load_options& loading, const char* name) {
    char* error = nullptr;
    pd_unload(pd_load(name, &loading, &error));
    std::string text = error ? error : "";
    pd_free(error);
    return text;
  };
  struct {
    pd_load_options known;
    std::int64_t later;
  } newer = {{.size = sizeof newer, .decode = "cpu", .random_weights = 1}, 0};
  EXPECT_EQ(refusal(newer.known, model.c_str()), "");
  EXPECT_EQ(refusal(newer.known, nullptr), "model is NULL");
  newer.later = 1;
  EXPECT_THAT(refusal(newer.known, model.c_str()), HasSubstr("does not know"));
  newer.known.size = offsetof(pd_load_options, random_weights);
  EXPECT_THAT(refusal(newer.known, model.c_str()), HasSubstr("no model.safetensors"));
  newer.known.size = 0;
  EXPECT_THAT(refusal(newer.known, model.c_str()), HasSubstr("sizeof"));
}

}  // namespace
}  // namespace pd
