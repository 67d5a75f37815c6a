#pragma once

#include "conversation/scripted_model.h"
#include "server/served.h"

namespace pd::test {

// A server whose model recites a script.
class Reciting {
 public:
  explicit Reciting(const std::vector<std::string>& script, bool thinks = true)
      : model(script, thinks),
        served([&](EngineOptions& engine, auto&) { engine = model.options(); }) {}

  Json reply(Json body) const {
    body["ignore_eos"] = false;
    if (!body.contains("max_tokens")) body["max_tokens"] = 80;
    const Reply got = served.chat(body);
    EXPECT_EQ(got.status, 200) << got.body;
    return got.json();
  }
  Json message(const Json& body) const { return reply(body)["choices"][0]["message"]; }
  // Through another protocol than the chat API.
  Json answer(std::string_view route, const Json& body) const {
    const Reply got = served.post(route, body);
    EXPECT_EQ(got.status, 200) << got.body;
    return got.json();
  }
  Json tokens(const Json& body) const {
    return served.post("/tokenize", Served::with_defaults(body)).json().at("tokens");
  }

  ScriptedModel model;
  Served served;
};

inline const std::vector<std::string> kThoughtTextAndCalls = {
    "<think>",
    "Two ports.",
    "</think>",
    "Let me ",
    "look.",
    "<tool_call>",
    "{\"name\": \"tide\", \"arguments\": {\"port\": ",
    "\"Brest\"}}",
    "</tool_call>",
    "<tool_call>{\"name\": \"tide\", \"arguments\": {}}</tool_call>"};

}  // namespace pd::test
