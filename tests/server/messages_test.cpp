// Anthropic's Messages API.

#include "server/reciting.h"

namespace pd::test {
namespace {

using testing::HasSubstr;

constexpr std::string_view kMessages = "/v1/messages";

Json message_request(const Json& changes = Json::object()) {
  Json body =
      R"({"model": "any", "max_tokens": 80, "messages": [{"role": "user", "content": "Tides?"}],
                  "tools": [{"name": "tide", "input_schema": {"type": "object"}}]})"_json;
  body.merge_patch(changes);
  return body;
}

TEST(Messages, GivesThoughtTextAndCalls) {
  const Reciting model(kThoughtTextAndCalls);
  const Json reply = model.answer(kMessages, message_request());
  const Json& blocks = reply["content"];
  ASSERT_EQ(blocks.size(), 4);
  EXPECT_EQ(blocks[0]["thinking"], "Two ports.");
  EXPECT_EQ(blocks[1]["text"], "Let me look.");
  EXPECT_EQ(blocks[2]["input"], R"({"port": "Brest"})"_json);
  EXPECT_NE(blocks[2]["id"], blocks[3]["id"]);
  EXPECT_EQ(reply["stop_reason"], "tool_use");

  const std::vector<Json> events =
      model.served.post(kMessages, message_request({{"stream", true}})).events();
  EXPECT_EQ(joined(events, "/content_block/type"), "thinkingtexttool_usetool_use");
  EXPECT_EQ(joined(events, "/delta/thinking") + joined(events, "/delta/text"),
            "Two ports.Let me look.");
  EXPECT_EQ(joined(events, "/delta/partial_json"), R"({"port": "Brest"}{})");
  EXPECT_EQ(events.front()["type"], "message_start");
  EXPECT_EQ(events.back()["type"], "message_stop");
  const Json& usage = events[events.size() - 2]["usage"];
  EXPECT_EQ(usage["input_tokens"], 1);
  EXPECT_EQ(usage["cache_read_input_tokens"], reply["usage"]["input_tokens"].get<int>() - 1);
}

TEST(Messages, GivesThePromptThatTheChatApiGives) {
  const Reciting model({"Yes."});
  const Json body = message_request(R"({
    "system": [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"},
               {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
      {"role": "user", "content": "Tides?"},
      {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"},
                                        {"type": "tool_use", "id": "1", "name": "tide", "input": {"port": "Brest"}}]},
      {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "is_error": true,
                                    "content": [{"type": "text", "text": "Shut."}]},
                                   {"type": "text", "text": "So?"}]}]})"_json);
  const Json chat = R"({"messages": [
      {"role": "system", "content": "Be brief."},
      {"role": "user", "content": "Tides?"},
      {"role": "assistant", "reasoning_content": "Hm.",
       "tool_calls": [{"id": "1", "function": {"name": "tide", "arguments": "{\"port\": \"Brest\"}"}}]},
      {"role": "tool", "tool_call_id": "1", "content": "Error: Shut."},
      {"role": "user", "content": "So?"}]})"_json;
  Json bare = body;
  bare.erase("tools");
  const int length = model.reply(chat)["usage"]["prompt_tokens"];
  EXPECT_EQ(model.answer("/v1/messages/count_tokens", bare)["input_tokens"], length);
  EXPECT_EQ(model.answer(kMessages, bare)["usage"]["cache_read_input_tokens"], length - 1);
  EXPECT_GT(model.answer("/v1/messages/count_tokens", body)["input_tokens"], length);
}

TEST(Messages, SaysWhyItStopped) {
  const Reciting model({"One, ", "two, ", "three."});
  EXPECT_EQ(model.answer(kMessages, message_request())["stop_reason"], "end_turn");
  EXPECT_EQ(model.answer(kMessages, message_request({{"max_tokens", 1}}))["stop_reason"],
            "max_tokens");
  const Json stopped =
      model.answer(kMessages, message_request({{"stop_sequences", {"four", "two"}}}));
  EXPECT_EQ(stopped["stop_reason"], "stop_sequence");
  EXPECT_EQ(stopped["stop_sequence"], "two");
  EXPECT_EQ(stopped["content"][0]["text"], "One, ");
}

TEST(Messages, ForcesACallOrASchema) {
  const Reciting model({"The sea is calm."}, false);
  const Json schema = R"({"properties": {"a": {"const": 1}}, "required": ["a"]})"_json;
  Json forced = message_request(R"({"tool_choice": {"type": "tool", "name": "tide"}})"_json);
  forced["tools"][0]["input_schema"] = schema;
  EXPECT_EQ(model.answer(kMessages, forced)["content"][0]["input"], R"({"a": 1})"_json);
  const Json held = message_request(
      {{"tools", nullptr},
       {"output_config", {{"format", {{"type", "json_schema"}, {"schema", schema}}}}}});
  EXPECT_EQ(Json::parse(model.answer(kMessages, held)["content"][0]["text"].get<std::string>()),
            R"({"a": 1})"_json);
}

TEST(Messages, RefusesInItsOwnShape) {
  const Served served([](EngineOptions& engine, server::ServerOptions& options) {
    engine.context = 512;
    options.api_key = "secret";
  });
  const auto with_key = [&](const std::string& key) {
    return exchange(served.port(), http_request("POST", "/v1/messages?beta=true",
                                                message_request({{"max_tokens", 1}}).dump(),
                                                "x-api-key: " + key + "\r\n"));
  };
  EXPECT_EQ(with_key("secret").status, 200);
  EXPECT_EQ(with_key("guess").json()["error"]["type"], "authentication_error");

  Json too_long = message_request();
  too_long["system"] = std::string(600, 'a');
  const std::pair<Json, std::string> cases[] = {
      {message_request({{"max_tokens", nullptr}}), "max_tokens is required"},
      {message_request(R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})"_json),
       "messages[0].content[0].type"},
      {message_request(
           R"({"tools": [{"type": "web_search_20250305", "name": "web_search"}]})"_json),
       "tools[0].type"},
      {message_request(R"({"tool_choice": {"type": "tool", "name": "other"}})"_json),
       "tool_choice.name"},
      {too_long, "prompt is too long"}};
  for (const auto& [body, words] : cases) {
    const Json error = served.post(kMessages, body, "x-api-key: secret\r\n").json();
    EXPECT_EQ(error["type"], "error");
    EXPECT_EQ(error["error"]["type"], "invalid_request_error");
    EXPECT_THAT(error["error"]["message"].get<std::string>(), HasSubstr(words));
  }
}

}  // namespace
}  // namespace pd::test
