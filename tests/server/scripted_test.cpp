// Requests whose answers are known, since the model recites a script.

#include <fstream>

#include "server/reciting.h"

namespace pd::test {
namespace {

using testing::HasSubstr;

const Json kTide = R"([{"type": "function", "function": {"name": "tide", "parameters": {
    "type": "object", "properties": {"port": {"const": "Brest"}}, "required": ["port"],
    "additionalProperties": false}}}])"_json;

TEST(Scripted, AStreamNeverLeaksAStopString) {
  const Reciting model({"go ", "HA", "LT", "! on"});
  const auto streamed = [&](const char* stop) {
    const Json body = {{"stop", stop}, {"stream", true}, {"ignore_eos", false}};
    return joined(model.served.complete(body).events(), "/choices/0/text");
  };
  EXPECT_EQ(streamed("HALT!"), "go ");
  EXPECT_EQ(streamed("HAT"), "go HALT! on");
}

TEST(Scripted, StopsSpareReasoningAndCallsAndReasoningIsCounted) {
  const Reciting model({"<think>", "The port.", "</think>", "<tool_call>",
                        "\n{\"name\": \"tide\", \"arguments\": {\"port\": \"Brest\"}}\n",
                        "</tool_call>"});
  for (const char* choice : {"auto", "required"}) {
    const Json reply =
        model.reply({{"tools", kTide}, {"tool_choice", choice}, {"stop", {"\n", "port"}}});
    const Json message = reply["choices"][0]["message"];
    EXPECT_EQ(message["reasoning_content"], "The port.");
    EXPECT_EQ(message["tool_calls"][0]["function"]["arguments"], R"({"port": "Brest"})");
    EXPECT_EQ(reply["choices"][0]["finish_reason"], "tool_calls");
    EXPECT_EQ(reply["usage"]["completion_tokens_details"]["reasoning_tokens"], 3);
  }
}

TEST(Scripted, ADocumentThatBreaksItsSchemaIsAnError) {
  const Reciting model({"[1", ", 1]"}, false);
  Json body =
      R"({"json_schema": {"type": "array", "uniqueItems": true}, "ignore_eos": false})"_json;
  const Reply whole = model.served.chat(body);
  EXPECT_EQ(whole.status, 500);
  EXPECT_THAT(whole.error(), HasSubstr("breaks the schema's 'uniqueItems' at #"));
  body["stream"] = true;
  const std::vector<Json> events = model.served.chat(body).events();
  EXPECT_THAT(Json(events).dump(), testing::Not(HasSubstr(R"("finish_reason":"stop")")));
  EXPECT_TRUE(events.back().contains("error"));
}

TEST(Scripted, StopTokenIdsEndTheAnswer) {
  const Reciting model({"Nine.", " And", " so on."});
  EXPECT_EQ(model.message({{"stop_token_ids", {model.model.id(" And")}}})["content"], "Nine.");
}

TEST(Scripted, EverySpellingOfAConstraintIsEnforced) {
  const Reciting model({"The sea is calm."}, false);
  const Json schema = {{"const", "rough"}};
  for (const Json& body :
       std::vector<Json>{{{"response_format", {{"type", "json_object"}, {"schema", schema}}}},
                         {{"response_format", {{"type", "json_schema"}, {"schema", schema}}}},
                         {{"json_schema", schema}},
                         {{"guided_json", schema}},
                         {{"guided_json", schema.dump()}},
                         {{"structured_outputs", {{"json", schema}}}},
                         {{"guided_choice", {"\"rough\""}}},
                         {{"structured_outputs", {{"choice", {"\"rough\""}}}}}}) {
    EXPECT_EQ(model.message(body)["content"], "\"rough\"") << body;
  }
  const Json object = model.message({{"structured_outputs", {{"json_object", true}}}})["content"];
  EXPECT_TRUE(Json::parse(object.get<std::string>()).is_object());
  EXPECT_THAT(model.message({{"guided_choice", {"yes", "no"}}})["content"],
              testing::AnyOf("yes", "no"));
}

TEST(Scripted, OtherServersNamesForTheSameThingAreHonoured) {
  const Reciting model({"One", " two", " three"});
  EXPECT_EQ(model.message({{"max_tokens", -1}, {"store", true}})["content"], "One two three");
  EXPECT_EQ(model.message({{"max_tokens", nullptr}, {"n_predict", 2}})["content"], "One two");
  EXPECT_EQ(model.reply({{"n_cmpl", 2}})["choices"].size(), 2);
  EXPECT_EQ(model.tokens({{"enable_thinking", false}}),
            model.tokens({{"chat_template_kwargs", {{"enable_thinking", false}}}}));
  EXPECT_NE(model.tokens({{"enable_thinking", false}}), model.tokens(Json::object()));
  const auto replayed = [&](const char* key) {
    return model.tokens({{"messages", {{{"role", "assistant"}, {key, "So."}}}}});
  };
  EXPECT_EQ(replayed("reasoning"), replayed("reasoning_content"));
  EXPECT_THAT(replayed("reasoning"), testing::Contains(model.model.id("<think>")));

  const Json open = R"({"continue_final_message": true, "messages": [
      {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Ha"}]})"_json;
  EXPECT_EQ(model.tokens(open).size(), model.tokens(Json::object()).size() + 2);
  EXPECT_EQ(model.tokens({{"add_generation_prompt", false}}).back(), model.model.id("<|im_end|>"));
}

TEST(Scripted, BehindTheRouterAClosedSchemaIsStrict) {
  const Reciting model(
      {"<tool_call>", R"({"name": "tide", "arguments": {"port": ")", "Paris\"}}", "</tool_call>"});
  Json body = {{"tools", kTide}};
  const auto arguments = [&] {
    return model.message(body)["tool_calls"][0]["function"]["arguments"].get<std::string>();
  };
  EXPECT_THAT(arguments(), HasSubstr("Paris"));
  body.update({{"separate_reasoning", true}, {"stream_reasoning", true}});
  EXPECT_THAT(arguments(), HasSubstr("Brest"));
  body["tools"][0]["function"]["parameters"]["not"] = true;  // which cannot be enforced
  EXPECT_THAT(arguments(), HasSubstr("Paris"));
}

TEST(Scripted, HealthFailsOnceTheWeightsHaveChanged) {
  const Reciting model({"Yes."});
  EXPECT_EQ(model.served.get("/health").status, 200);
  std::ofstream(model.model.folder().path() / "model.safetensors") << "gone";
  const Reply health = model.served.get("/health");
  EXPECT_EQ(health.status, 503);
  EXPECT_THAT(health.body, testing::Not(HasSubstr("safetensors")));
  const Reply answer = model.served.chat(Json::object());
  EXPECT_EQ(answer.status, 500);
  EXPECT_THAT(answer.error(), HasSubstr("model.safetensors"));
}

}  // namespace
}  // namespace pd::test
