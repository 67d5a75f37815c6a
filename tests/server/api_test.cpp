// The fields of requests and replies. A schema with one value makes the model say a given text.

#include <set>

#include "server/served.h"

namespace pd::test {
namespace {

using testing::HasSubstr;

Json saying(const std::string& text, const Json& more = Json::object()) {
  Json body = {{"max_tokens", 100}};
  body["response_format"] = {{"type", "json_schema"},
                             {"json_schema", {{"schema", {{"const", text}}}}}};
  // Left alone, the model might put spaces around it.
  body["logit_bias"] = {{"34", 100}, {std::to_string(kEos), 100}};
  body.update(more);
  return body;
}

Json with_tool(const Json& more) {
  Json body = R"({"max_tokens": 200, "tools": [{"type": "function", "function": {"name": "paint",
      "parameters": {"type": "object", "properties": {"colour": {"enum": ["red", "teal"]}},
                     "required": ["colour"], "additionalProperties": false}}}],
      "tool_choice": {"type": "function", "function": {"name": "paint"}}})"_json;
  body.update(more);
  return body;
}

class Api : public testing::Test {
 protected:
  Json choice(const Reply& reply) const {
    EXPECT_EQ(reply.status, 200) << reply.body;
    return reply.json().at("choices").at(0);
  }
  std::string text(const Json& body) const { return choice(served.complete(body)).at("text"); }
  std::string prompt_of(const Json& body) const {
    const Json tokens = served.post("/tokenize", body).json();
    return served.post("/detokenize", tokens).json().at("prompt");
  }

  Served served;
};

TEST_F(Api, AReplyHasUsagePlanAndTimings) {
  const Json reply = served.chat({{"model", "any"}, {"unheard_of", 1}}).json();
  EXPECT_EQ(reply["object"], "chat.completion");
  EXPECT_EQ(reply["model"], served.get("/v1/models").json()["data"][0]["id"]);
  EXPECT_EQ(reply["choices"][0]["finish_reason"], "length");
  EXPECT_EQ(reply["usage"], R"({"prompt_tokens": 22, "completion_tokens": 8, "total_tokens": 30,
                                "prompt_tokens_details": {"cached_tokens": 0}})"_json);
  EXPECT_EQ(reply["plan"], R"([{"device": "cpu", "start": 0, "end": 22}])"_json);
  EXPECT_GT(reply["timings"]["ttft_ms"], 0);
  const Json again = served.chat(Json::object()).json();
  EXPECT_EQ(again["usage"]["prompt_tokens_details"]["cached_tokens"], 21);
  EXPECT_EQ(again["choices"], reply["choices"]);
}

TEST_F(Api, MaxCompletionTokensAloneEndsTheAnswer) {
  const Json reply = served.chat({{"max_tokens", nullptr}, {"max_completion_tokens", 6}}).json();
  EXPECT_EQ(reply["usage"]["completion_tokens"], 6);
  EXPECT_EQ(reply["choices"][0]["finish_reason"], "length");
}

TEST_F(Api, UsageComesAfterTheFinishAndBeforeDone) {
  const std::vector<Json> events =
      served.chat({{"stream", true}, {"stream_options", {{"include_usage", true}}}}).events();
  const auto last = events.rbegin();
  EXPECT_EQ(events.front()["choices"][0]["delta"]["role"], "assistant");
  EXPECT_EQ(last[2]["choices"][0]["finish_reason"], "length");
  EXPECT_EQ(last[2]["usage"], nullptr);
  EXPECT_TRUE(last[2].contains("plan"));
  EXPECT_EQ(last[1]["choices"], Json::array());
  EXPECT_EQ(last[1]["usage"]["completion_tokens"], 8);
  EXPECT_EQ(last[0], "[DONE]");
}

TEST_F(Api, AStreamNeverSplitsACharacter) {
  for (const auto& [limit, expected] : {std::pair{100, "\"🦉 鬱\""}, {3, "\"\uFFFD"}}) {
    const Json whole = choice(served.chat(saying("🦉 鬱", {{"max_tokens", limit}})));
    EXPECT_EQ(whole["message"]["content"], expected);
    EXPECT_EQ(whole["finish_reason"], limit == 3 ? "length" : "stop");
    const Reply stream = served.chat(saying("🦉 鬱", {{"max_tokens", limit}, {"stream", true}}));
    EXPECT_EQ(joined(stream.events(), "/choices/0/delta/content"), expected);
  }
}

TEST_F(Api, EveryEosEndsTheAnswerUnprinted) {
  const Served two([](auto&, auto&) {}, {{"eos_token_id", {65, 66}}});
  for (const char* eos : {"65", "66"}) {
    const Json ended = choice(two.complete({{"ignore_eos", false}, {"logit_bias", {{eos, 100}}}}));
    EXPECT_EQ(ended["text"], "");
    EXPECT_EQ(ended["finish_reason"], "stop");
  }
}

TEST_F(Api, NullContentPartsAndTheDeveloperRoleReachThePrompt) {
  const Json body = R"({"messages": [
      {"role": "developer", "content": "Be brief."},
      {"role": "user", "content": [{"type": "text", "text": "red"}, {"type": "text", "text": "kite"}]},
      {"role": "assistant", "content": null, "tool_calls": [
          {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"a\":1}"}}]},
      {"role": "tool", "tool_call_id": "1", "content": "2"}]})"_json;
  EXPECT_EQ(served.chat(body).status, 200);
  EXPECT_EQ(prompt_of(body),
            "[system]Be brief.[user]red\nkite[assistant]<tool_call>\n"
            "{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call>[tool]2[assistant]");
}

TEST_F(Api, AForcedCallFollowsItsSchemaStreamedOrNot) {
  const Json whole = choice(served.chat(with_tool(Json::object())));
  EXPECT_EQ(whole["finish_reason"], "tool_calls");
  EXPECT_EQ(whole["message"]["content"], nullptr);
  const Json call = whole["message"]["tool_calls"].at(0)["function"];
  EXPECT_EQ(call["name"], "paint");
  EXPECT_THAT(Json::parse(call["arguments"].get<std::string>())["colour"],
              testing::AnyOf("red", "teal"));

  const std::vector<Json> events = served.chat(with_tool({{"stream", true}})).events();
  EXPECT_EQ(joined(events, "/choices/0/delta/tool_calls/0/function/name"), "paint");
  EXPECT_EQ(joined(events, "/choices/0/delta/tool_calls/0/function/arguments"),
            call["arguments"].get<std::string>());
  EXPECT_EQ(events.rbegin()[1]["choices"][0]["finish_reason"], "tool_calls");
}

TEST_F(Api, ACallThatIsCutOffEndsWithLength) {
  const Json cut = choice(served.chat(with_tool({{"max_tokens", 50}})));
  EXPECT_EQ(cut["finish_reason"], "length");
  EXPECT_EQ(cut["message"]["tool_calls"].size(), 1);
  const Reply stream = served.chat(with_tool({{"max_tokens", 50}, {"stream", true}}));
  EXPECT_EQ(stream.events().rbegin()[1]["choices"][0]["finish_reason"], "length");
}

TEST_F(Api, ToolChoiceNoneHidesTheTools) {
  EXPECT_THAT(prompt_of(Served::with_defaults(with_tool(Json::object()))), HasSubstr("paint"));
  EXPECT_EQ(prompt_of(Served::with_defaults(with_tool({{"tool_choice", "none"}}))),
            "[user]Hello[assistant]");
}

TEST_F(Api, ThinkingGoesToReasoningContent) {
  const Json message =
      choice(served.chat({{"reasoning_effort", "low"}, {"logit_bias", {{"104", 100}}}}))["message"];
  EXPECT_EQ(message["reasoning_content"], "hhhhhhhh");
  EXPECT_EQ(message["content"], "");
}

TEST_F(Api, SeedsRepeatAndChoicesDiffer) {
  const Json three = served.complete({{"temperature", 1}, {"seed", 7}, {"n", 3}}).json();
  EXPECT_EQ(three["usage"]["prompt_tokens"], 5);
  EXPECT_EQ(three["usage"]["completion_tokens"], 24);
  EXPECT_NE(three["choices"][0]["text"], three["choices"][1]["text"]);
  EXPECT_EQ(three["choices"],
            served.complete({{"temperature", 1}, {"seed", 7}, {"n", 3}}).json()["choices"]);
  EXPECT_EQ(three["choices"][0]["text"], text({{"temperature", 1}, {"seed", 7}}));
  for (int i = 1; i < 3; ++i) {
    EXPECT_EQ(three["choices"][i]["index"], i);
    EXPECT_NE(three["choices"][i]["text"], text({{"temperature", 1}, {"seed", 7 + i}}));
  }
  const Json random = {{"temperature", 1}, {"seed", -1}, {"max_tokens", 30}};
  EXPECT_NE(text(random), text(random));
}

TEST_F(Api, SaltsKeepCachesApart) {
  const auto cached = [&](const Json& salt) {
    return served.chat({{"cache_salt", salt}})
        .json()["usage"]["prompt_tokens_details"]["cached_tokens"];
  };
  EXPECT_THAT((std::array{cached("a"), cached("b"), cached(nullptr), cached("a"), cached("b")}),
              testing::ElementsAre(0, 0, 0, 21, 21));
}

// Longer than one step's scores, and than one batch of their JSON.
TEST_F(Api, AnEchoedPromptScoresAsItDidWhenItWasWritten) {
  const Json written = choice(served.complete({{"prompt", "a"},
                                               {"max_tokens", 100},
                                               {"logprobs", 1},
                                               {"logit_bias", {{"98", 100}, {"99", 100}}},
                                               {"temperature", 1},
                                               {"seed", 1}}));
  Json body = {{"prompt", "a" + written["text"].get<std::string>()},
               {"echo", true},
               {"logprobs", 1},
               {"max_tokens", 0}};
  const Json read = choice(served.complete(body));
  EXPECT_EQ(read["text"], body["prompt"]);
  const Json scores = read["logprobs"]["token_logprobs"];
  ASSERT_EQ(scores.size(), 101);
  EXPECT_EQ(scores[0], nullptr);
  EXPECT_EQ(read["logprobs"]["top_logprobs"][0], nullptr);
  EXPECT_EQ(read["logprobs"]["text_offset"][100], 100);
  for (int i = 0; i < 100; ++i) {
    EXPECT_NEAR(scores[i + 1], written["logprobs"]["token_logprobs"][i], 1e-3);
  }
  body.update({{"stream", true}, {"max_tokens", 2}});
  std::size_t streamed = 0;
  for (const Json& event : served.complete(body).events()) {
    const Json::json_pointer tokens("/choices/0/logprobs/tokens");
    if (event.contains(tokens)) streamed += event[tokens].size();
  }
  EXPECT_EQ(streamed, 103);
}

TEST_F(Api, PromptsMayBeTextsOrIdsAndEchoed) {
  const Json reply = served.complete({{"prompt", {"ab", {97, 98}, "c"}}, {"echo", true}}).json();
  EXPECT_EQ(reply["choices"][0]["text"], "ab" + text({{"prompt", "ab"}}));
  EXPECT_EQ(reply["choices"][1]["text"], reply["choices"][0]["text"]);
  EXPECT_EQ(reply["choices"][2]["text"], "c" + text({{"prompt", {99}}}));
}

TEST_F(Api, PenaltiesWearABiasDown) {
  const Json bias = {{"97", 100}, {"98", 95}};
  EXPECT_EQ(text({{"logit_bias", bias}, {"presence_penalty", 1}}), "aaaaaaaa");
  EXPECT_THAT(text({{"logit_bias", bias}, {"frequency_penalty", 2}}), HasSubstr("b"));
}

TEST_F(Api, LogprobsAreTheModelsOwnBeforeAnyBias) {
  const Json plain =
      choice(served.chat({{"logprobs", true}, {"top_logprobs", 3}}))["logprobs"]["content"];
  ASSERT_EQ(plain.size(), 8);
  const Json top = plain[0]["top_logprobs"];
  ASSERT_EQ(top.size(), 3);
  EXPECT_EQ(plain[0]["bytes"], top[0]["bytes"]);
  const Json forced = choice(
      served.chat({{"logprobs", true},
                   {"logit_bias", {{top[2]["bytes"][0].dump(), 100}}}}))["logprobs"]["content"][0];
  EXPECT_NEAR(forced["logprob"], top[2]["logprob"], 1e-3);
  EXPECT_EQ(forced["top_logprobs"], Json::array());

  const Json raw =
      choice(served.complete({{"logprobs", 2}, {"logit_bias", {{"97", 100}}}}))["logprobs"];
  EXPECT_EQ(raw["text_offset"], Json({0, 1, 2, 3, 4, 5, 6, 7}));
  EXPECT_EQ(raw["top_logprobs"][0]["a"], raw["token_logprobs"][0]);
}

TEST_F(Api, OverflowIsRefusedWithBothCountsOrEndsWithLength) {
  const Served small([](EngineOptions& engine, auto&) { engine.context = 128; });
  const Reply refused = small.complete({{"prompt", std::string(200, 'x')}, {"stream", true}});
  EXPECT_THAT(refused.error(), HasSubstr("200 tokens and the context holds 128"));
  EXPECT_EQ(refused.json()["error"]["code"], "context_length_exceeded");
  const Json cut = small.complete({{"prompt", std::string(120, 'x')}, {"max_tokens", 50}}).json();
  EXPECT_EQ(cut["usage"]["completion_tokens"], 8);
  EXPECT_EQ(cut["choices"][0]["finish_reason"], "length");
}

TEST_F(Api, WhatCannotBeHonouredIsRefusedByName) {
  const Json cases = R"([
      ["messages", {"messages": []}],
      ["messages[0].role", {"messages": [{"role": "pilot"}]}],
      ["messages[0].content[0].type", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}],
      ["max_tokens", {"max_tokens": 0}], ["max_tokens", {"max_tokens": 1.5}],
      ["temperature", {"temperature": "hot"}], ["top_p", {"top_p": 2}], ["n", {"n": 1000}],
      ["stop[0]", {"stop": [1]}], ["stream", {"stream": 1}], ["seed", {"seed": 1e30}],
      ["logit_bias", {"logit_bias": {"256": 1}}], ["logit_bias", {"logit_bias": {"1": 101}}],
      ["top_logprobs", {"top_logprobs": 2}], ["functions", {"functions": [{}]}],
      ["modalities", {"modalities": ["audio"]}], ["echo", {"echo": true}],
      ["messages[0].content", {"messages": [{"role": "user", "contents": "hello"}]}],
      ["messages[0].content", {"messages": [{"role": "assistant", "text": "hello"}]}],
      ["messages[0].content", {"messages": [{"role": "user", "content": null}]}],
      ["messages[0].images", {"messages": [{"role": "user", "content": "", "images": ["a"]}]}],
      ["grammar", {"grammar": "root ::= \"a\""}], ["guided_regex", {"guided_regex": "a"}],
      ["structured_outputs.regex", {"structured_outputs": {"regex": "a"}}],
      ["guided_json", {"guided_json": {}, "json_schema": {}}], ["guided_choice", {"guided_choice": []}],
      ["min_tokens", {"min_tokens": 5}], ["typical_p", {"typical_p": 0.5}], ["mirostat", {"mirostat": 2}],
      ["repeat_last_n", {"repeat_last_n": 64, "repeat_penalty": 1.1}],
      ["truncate_prompt_tokens", {"truncate_prompt_tokens": 5}],
      ["stop_token_ids[0]", {"stop_token_ids": [256]}],
      ["tool_choice", {"tool_choice": "required"}],
      ["tool_choice.function.name", {"tool_choice": {"function": {"name": "f"}}}],
      ["response_format.type", {"response_format": {"type": "xml"}}],
      ["response_format.json_schema.schema", {"response_format": {"type": "json_schema",
          "json_schema": {"schema": {"unevaluatedItems": {"type": "string"}}}}}]])"_json;
  for (const Json& one : cases) {
    const Reply reply = served.chat(one[1]);
    ASSERT_EQ(reply.status, 400) << one;
    EXPECT_EQ(reply.json()["error"]["param"], one[0]);
  }
  for (const Json& body : R"([{"suffix": "x"}, {"best_of": 2}, {"max_tokens": 0},
                              {"prompt": ""}, {"prompt": [256]}, {"prompt": null}])"_json) {
    EXPECT_EQ(served.complete(body).status, 400) << body;
  }
}

TEST_F(Api, AFieldThatAsksForNothingIsAccepted) {
  EXPECT_EQ(served
                .chat(R"({"min_tokens": 0, "typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5,
      "repeat_last_n": 64, "grammar": "", "bad_words": [], "skip_special_tokens": true,
      "continue_final_message": false, "guided_json": null, "cache_prompt": true})"_json)
                .status,
            200);
}

TEST_F(Api, EveryListAndStringHasALimit) {
  const Json tool = {{"type", "function"}, {"function", {{"name", "f"}}}};
  const Json message = {{"role", "user"}, {"content", ""}};
  const std::pair<const char*, Json> cases[] = {
      {"stop", {{"stop", Json(257, "a")}}},
      {"stop", {{"stop", std::string(4097, 'a')}}},
      {"stop_token_ids", {{"stop_token_ids", Json(257, 1)}}},
      {"cache_salt", {{"cache_salt", std::string(1025, 'a')}}},
      {"tools", {{"tools", Json(4097, tool)}}},
      {"tool_choice.allowed_tools.tools",
       {{"tools", Json(1, tool)},
        {"tool_choice", {{"allowed_tools", {{"mode", "auto"}, {"tools", Json(4097, tool)}}}}}}},
      {"guided_choice", {{"guided_choice", Json(10'001, "a")}}},
      {"messages", {{"messages", Json(50'001, message)}}},
      {"chat_template_kwargs", {{"chat_template_kwargs", {{"a", Json(250'001, 0)}}}}}};
  for (const auto& [name, body] : cases) {
    const Reply reply = served.chat(body);
    ASSERT_EQ(reply.status, 400) << name;
    EXPECT_EQ(reply.json()["error"]["param"], name);
  }
  const std::string commas = "[" + std::string(2'500'000, ',');
  EXPECT_THAT(exchange(served.port(), http_request("POST", "/v1/completions", commas)).error(),
              HasSubstr("too many values"));
}

// Each value of a full request in turn, replaced by one of every type.
TEST_F(Api, NoValueAnywhereIsAServerError) {
  const Json full = Served::with_defaults(with_tool(R"({"max_tokens": 2, "n": 1, "stop": ["x"],
      "logit_bias": {"1": 1}, "stream_options": {"include_usage": true}, "prompt": [[1]],
      "chat_template_kwargs": {"enable_thinking": false}, "tokens": [1],
      "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}},
      "messages": [{"role": "assistant", "content": [{"type": "text", "text": "a"}], "tool_calls": [
          {"id": "1", "function": {"name": "f", "arguments": "{}"}}]}]})"_json));
  std::set<Json::json_pointer> places;
  const Json leaves = full.flatten();
  for (const auto& [leaf, value] : leaves.items()) {
    for (Json::json_pointer at(leaf); !at.empty(); at.pop_back()) places.insert(at);
  }
  for (const Json::json_pointer& place : places) {
    for (const Json& value : R"([null, true, -1, 1e300, "", "\u0000", [], [[]], {}])"_json) {
      Json body = full;
      body[place] = value;
      body["max_completion_tokens"] = 2;
      for (const char* path : {"/v1/chat/completions", "/v1/completions", "/detokenize"}) {
        const Reply reply = served.post(path, body);
        ASSERT_THAT(reply.status, testing::AnyOf(200, 400))
            << place << " = " << value << reply.body;
      }
    }
  }
}

}  // namespace
}  // namespace pd::test
