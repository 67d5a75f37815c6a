#pragma once

#include <array>
#include <memory>
#include <nlohmann/json.hpp>

#include "text/reply/reply.h"

// One syntax of each kind, as a Dialect would learn it.
namespace pd::test {

inline const ReplySyntax kNoCalls;

inline const ReplySyntax kQwen = {.calls = CallSyntax{.openings = {"<tool_call>"},
                                                      .head = "{\"name\": \"\1\", \"arguments\":",
                                                      .tail = "}",
                                                      .close = "\n</tool_call>",
                                                      .next = "<tool_call>"}};

inline const ReplySyntax kLlama3 = {.calls =
                                        CallSyntax{.openings = {"", "<|python_tag|>"},
                                                   .head = "{\"name\": \"\1\", \"parameters\":",
                                                   .tail = "}"}};

inline const ReplySyntax kMistral = {.calls =
                                         CallSyntax{.openings = {"[TOOL_CALLS]["},
                                                    .head = "{\"name\": \"\1\", \"arguments\":",
                                                    .tail = ", \"id\": \"\3\"}",
                                                    .next = ",",
                                                    .end = "]"}};

inline const ReplySyntax kQwen35 = {.calls = CallSyntax{.openings = {"<tool_call>\n<function=\1>"},
                                                        .close = "\n</function>\n</tool_call>",
                                                        .next = "<tool_call>\n<function=\1>",
                                                        .notation = Notation::kTagged,
                                                        .text_key = "\n<parameter=\2>\n",
                                                        .any_key = "\n<parameter=\2>\n",
                                                        .value_close = "\n</parameter>",
                                                        .value_lead = "\n",
                                                        .value_trail = "\n"}};

inline const ReplySyntax kGemma4 = {.think_open = "<|channel>thought",
                                    .think_close = "<channel|>",
                                    .calls = CallSyntax{.openings = {"<|tool_call>call:\1"},
                                                        .close = "<tool_call|>",
                                                        .next = "<|tool_call>call:\1",
                                                        .notation = Notation::kBraces,
                                                        .quote = "<|\"|>",
                                                        .sorts_keys = true}};

inline const ReplySyntax kLfm = {.calls = CallSyntax{.openings = {"<|tool_call_start|>[\1"},
                                                     .next = ", \1",
                                                     .end = "]<|tool_call_end|>",
                                                     .notation = Notation::kPython}};

inline const ReplySyntax kHarmony = {
    .think_open = "<|channel|>analysis<|message|>",
    .think_close = "<|end|><|start|>assistant",
    .answer_opens = {"<|channel|>final<|message|>", "<|channel|>commentary<|message|>"},
    .has_channels = true,
    .calls = CallSyntax{
        .openings = {"to=functions.\1<|channel|>commentary json<|message|>",
                     "<|channel|>commentary to=functions.\1 <|constrain|>json<|message|>"}}};

inline const std::array kWithCalls = {&kQwen,   &kLlama3, &kMistral, &kQwen35,
                                      &kGemma4, &kLfm,    &kHarmony};

// With the tools `go`, and `f` of an integer `n` and a string `s`.
inline ReplyFormat format_of(const ReplySyntax& syntax, bool thinking = false) {
  auto tools = std::make_shared<ToolTable>();
  tools->add("f", OrderedJson::parse(
                      R"({"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}})"));
  tools->add("go", {});
  return {std::make_shared<ReplySyntax>(syntax), tools, thinking};
}

}  // namespace pd::test
