#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// How a model marks up its replies. The parser reads by this, and grammars are made from it.
namespace pd {

// Text in which white space is free, and in which these bytes stand for what varies.
using Pattern = std::string;
inline constexpr char kNameSlot = '\1';    // a tool's name
inline constexpr char kKeySlot = '\2';     // an argument's name
inline constexpr char kWordSlot = '\3';    // an id, or a type's name
inline constexpr char kNumberSlot = '\4';  // a call's index

// How the arguments of a call are written.
enum class Notation {
  kJson,    // {"a": "x"}
  kBraces,  // {a:<|"|>x<|"|>}, with a quote of the model's own and no escapes
  kPython,  // (a="x")
  kTagged,  // <parameter=a>x</parameter>, where a string has no quotes
};

// Calls are: opening head ARGUMENTS tail close { next head ARGUMENTS tail close } end
struct CallSyntax {
  std::vector<Pattern> openings;  // the template's own is the first
  // If a call is a JSON object that has its name in it, that object up to and after its arguments.
  Pattern head, tail;
  Pattern close;
  std::optional<Pattern> next;  // none if a turn has one call at most
  Pattern end;

  Notation notation = Notation::kJson;
  std::string quote;          // for kBraces
  bool sorts_keys = false;    // as the template does
  Pattern text_key, any_key;  // for kTagged: before a string, and before another value
  Pattern value_close;        // after either
  std::string value_lead;     // the white space on each side of a value that is not part of it
  std::string value_trail;

  bool is_object() const { return !head.empty(); }
};

// A reply is: [ think_open REASONING think_close ] [ answer_open ANSWER answer_close ] [ CALLS ]
struct ReplySyntax {
  Pattern think_open = "<think>";
  Pattern think_close = "</think>";
  std::vector<Pattern> answer_opens;  // the template's own is the first
  Pattern answer_close;
  // Whether each part is a message of its own. Then think_close only parts two messages, and calls
  // begin only where a message does.
  bool has_channels = false;
  std::optional<CallSyntax> calls;

  // Whether the opening is known for one in the middle of a text too.
  bool interrupts(std::string_view opening) const;
  // Whether any pattern has this text.
  bool mentions(std::string_view marker) const;
};

}  // namespace pd
