// OpenAI's Responses API.

#include "server/reciting.h"
#include "server/response_store.h"

namespace pd::test {
namespace {

constexpr std::string_view kResponses = "/v1/responses";

Json response_request(const Json& changes = Json::object()) {
  Json body = R"({"input": "Tides?", "max_output_tokens": 80,
                  "tools": [{"type": "function", "name": "tide", "parameters": {"type": "object"}}]})"_json;
  body.merge_patch(changes);
  return body;
}

TEST(Responses, GivesThoughtTextAndCalls) {
  const Reciting model(kThoughtTextAndCalls);
  const Json reply = model.answer(kResponses, response_request());
  const Json& items = reply["output"];
  ASSERT_EQ(items.size(), 4);
  EXPECT_EQ(items[0]["content"][0]["text"], "Two ports.");
  EXPECT_EQ(items[1]["content"][0]["text"], "Let me look.");
  EXPECT_EQ(items[2]["arguments"], R"({"port": "Brest"})");
  EXPECT_NE(items[2]["call_id"], items[3]["call_id"]);
  EXPECT_EQ(reply["usage"]["output_tokens_details"]["reasoning_tokens"], 3);

  const std::vector<Json> events =
      model.served.post(kResponses, response_request({{"stream", true}})).events();
  EXPECT_EQ(joined(events, "/delta"), R"(Two ports.Let me look.{"port": "Brest"}{})");
  for (std::size_t i = 0; i < events.size(); ++i) EXPECT_EQ(events[i]["sequence_number"], i);
  EXPECT_EQ(events.back()["type"], "response.completed");
  EXPECT_EQ(events.back()["response"]["output"][3], events[events.size() - 2]["item"]);

  const Json cut = model.answer(kResponses, response_request({{"max_output_tokens", 7}}));
  EXPECT_EQ(cut["incomplete_details"]["reason"], "max_output_tokens");
  EXPECT_EQ(cut["output"].back()["status"], "incomplete");
}

TEST(Responses, EachWayToGoOnGivesTheSamePrompt) {
  const Reciting model(kThoughtTextAndCalls);
  const Json first = model.answer(kResponses, response_request());
  Json results,
      replayed =
          R"([{"role": "user", "content": [{"type": "input_text", "text": "Tides?"}]}])"_json;
  Json referred = replayed;
  for (const Json& item : first["output"]) {
    replayed.push_back(item);
    referred.push_back({{"type", "item_reference"}, {"id", item["id"]}});
    if (item.contains("call_id"))
      results.push_back(
          {{"type", "function_call_output"}, {"call_id", item["call_id"]}, {"output", "Low."}});
  }
  const Json usage = model.answer(
      kResponses,
      response_request({{"previous_response_id", first["id"]}, {"input", results}}))["usage"];
  EXPECT_GE(usage["input_tokens_details"]["cached_tokens"], first["usage"]["input_tokens"]);
  for (Json input : {replayed, referred}) {
    input.insert(input.end(), results.begin(), results.end());
    const Json again = model.answer(kResponses, response_request({{"input", input}}))["usage"];
    EXPECT_EQ(again["input_tokens"], usage["input_tokens"]);
    EXPECT_EQ(again["input_tokens_details"]["cached_tokens"], usage["input_tokens"].get<int>() - 1);
  }
}

TEST(Responses, StoresOnlyWhatItMay) {
  const Reciting model({"Yes."});
  const auto route_of = [](const Json& reply) {
    return "/v1/responses/" + reply["id"].get<std::string>();
  };
  EXPECT_EQ(
      model.served.get(route_of(model.answer(kResponses, response_request({{"store", false}}))))
          .status,
      404);
  const Json kept = model.answer(kResponses, response_request());
  EXPECT_EQ(model.served.get(route_of(kept)).json(), kept);
  EXPECT_EQ(exchange(model.served.port(), http_request("DELETE", route_of(kept))).status, 200);
  EXPECT_EQ(model.served.post(kResponses, response_request({{"previous_response_id", kept["id"]}}))
                .json()["error"]["code"],
            "previous_response_not_found");
}

TEST(Responses, TheStoreDropsWhatWasUsedLongestAgo) {
  server::ResponseStore store(2500);
  const auto put = [&](const char* id, int bytes) { store.put(id, {std::string(bytes, 'x'), ""}); };
  put("a", 1000);
  put("b", 1000);
  EXPECT_TRUE(store.find("a"));
  put("c", 1000);
  put("huge", 3000);
  EXPECT_TRUE(store.find("a") && store.find("c"));
  EXPECT_FALSE(store.find("b") || store.find("huge"));
}

TEST(Responses, ACustomToolGetsFreeText) {
  const Reciting model({"<tool_call>",
                        R"({"name": "files__patch", "arguments": {"input": "+a\n-b"}})",
                        "</tool_call>"});
  const Json reply = model.answer(kResponses, response_request(R"({"tools": [{"type": "web_search"},
      {"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "patch"}]}]})"_json));
  const Json& call = reply["output"][0];
  EXPECT_EQ(call["type"], "custom_tool_call");
  EXPECT_EQ(call["namespace"], "files");
  EXPECT_EQ(call["name"], "patch");
  EXPECT_EQ(call["input"], "+a\n-b");
  EXPECT_THAT(reply["notes"].dump(), testing::HasSubstr("cannot search the web"));
}

TEST(Responses, NamesWhatItRefuses) {
  const Served served;
  const std::pair<const char*, const char*> cases[] = {
      {R"({"background": true})", "background"},
      {R"({"truncation": "auto"})", "truncation"},
      {R"({"input": []})", "input"},
      {R"({"input": [{"role": "user", "content": [{"type": "input_image"}]}]})",
       "input[0].content[0].type"},
      {R"({"input": [{"type": "item_reference", "id": "msg_1"}]})", "input[0].id"},
      {R"({"tools": [{"type": "file_search"}]})", "tools[0].type"},
      {R"({"tool_choice": {"type": "web_search"}})", "tool_choice"}};
  for (const auto& [change, param] : cases) {
    EXPECT_EQ(
        served.post(kResponses, response_request(Json::parse(change))).json()["error"]["param"],
        param);
  }
}

}  // namespace
}  // namespace pd::test
