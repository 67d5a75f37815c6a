#include "text/grammar/calls.h"

#include "base/error.h"
#include "text/grammar/compiler.h"
#include "text/grammar/text.h"
#include "text/reply/pattern.h"

namespace pd::grammar {
namespace {

class Calls {
 public:
  Calls(const ReplySyntax& syntax, const CallSyntax& calls, const OrderedJson& tools, bool several)
      : syntax_(syntax), calls_(calls), compiler_(calls), build_(compiler_.builder()) {
    const int again = build_.choice({markup(build_, " " + calls_.end, Rules::kEnd)});
    int tail = markup(build_, " " + calls_.close, again);
    // What follows the arguments in an object, such as an id, is of no use to us.
    if (calls_.is_object())
      tail = build_.choice({markup(build_, calls_.tail, tail), markup(build_, "}", tail)});
    for (const Tool& tool : compiler_.schemas().read_tools(tools)) {
      const int arguments = compiler_.arguments(tool, tail);
      const bool is_json = calls_.notation == Notation::kJson;
      tools_.emplace_back(tool.name, is_json ? build_.gap(arguments) : arguments);
    }
    if (calls_.is_object()) {
      heads_ = {calls_.head};
      if (calls_.openings.front().empty())
        heads_.push_back(R"({"type": "function", )" + calls_.head.substr(1));
    }
    if (several && calls_.next) build_.link(again, call(" " + *calls_.next));
  }

  Rules forced() && {
    const int start = build_.add();
    for (const Pattern& opening : calls_.openings) build_.link(start, build_.gap(call(opening)));
    return std::move(compiler_).finish(start);
  }

  Rules or_text() && {
    const int start = build_.add();
    // A thought would hide how the reply opens; Grammar::after_thinking() allows one.
    FreeText text = {.openings = {syntax_.think_open}};
    std::vector<Pattern> openings = calls_.openings;
    if (calls_.is_object() && !openings.front().empty())
      openings.emplace_back();  // as the parser has it
    for (const Pattern& opening : openings) {
      if (syntax_.interrupts(opening)) {
        const std::string lead(lead_of(opening));
        const auto [exit, fresh] = text.exits.try_emplace(lead);
        if (fresh) exit->second = build_.add();
        build_.link(exit->second, call(opening.substr(lead.size())));
      } else {
        build_.link(start, build_.gap(call(opening)));
        if (!syntax_.has_channels) add_starts(opening, text.openings);
      }
    }
    if (!syntax_.has_channels) {
      build_.link(start, free_text(build_, text));
      return std::move(compiler_).finish(start);
    }
    const std::string_view parting = lead_of(syntax_.think_close);
    const int next_message = markup(build_, syntax_.think_close.substr(parting.size()), start);
    const int answer = free_text(build_, {.exits = {{std::string(parting), next_message}}});
    for (const Pattern& open : syntax_.answer_opens)
      build_.link(start, markup(build_, " " + open, answer));
    return std::move(compiler_).finish(start);
  }

 private:
  // One call that opens so. The tools share what comes before their names.
  int call(const Pattern& opening) {
    const int start = build_.add();
    for (const Pattern& head : heads_) {
      const Pattern whole = opening + head;
      const std::size_t slot = whole.find(kNameSlot);
      const int names = build_.add();
      for (const auto& [name, arguments] : tools_)
        build_.link(names, markup(build_, whole.substr(slot), arguments, name));
      const bool spaced = slot > 0 && (is_space(whole[slot - 1]) || whole[slot - 1] == ',');
      build_.link(start, markup(build_, whole.substr(0, slot), spaced ? build_.gap(names) : names));
    }
    return start;
  }

  // How such a call starts, up to where it has named a tool.
  void add_starts(const Pattern& opening, std::vector<std::string>& starts) const {
    for (const Pattern& head : heads_) {
      const Pattern whole = opening + head;
      const std::size_t slot = whole.find(kNameSlot);
      const std::string_view after = lead_of(std::string_view(whole).substr(slot + 1));
      for (const auto& [name, arguments] : tools_) {
        starts.push_back(whole.substr(0, slot) + name +
                         std::string(!after.empty()                         ? after
                                     : calls_.notation == Notation::kPython ? "("
                                                                            : "{"));
      }
    }
  }

  const ReplySyntax& syntax_;
  const CallSyntax& calls_;
  Compiler compiler_;
  Builder& build_;
  std::vector<Pattern> heads_ = {""};
  std::vector<std::pair<std::string, int>> tools_;  // and where the arguments of each begin
};

}  // namespace

Rules compile_calls(const ReplySyntax& syntax, const OrderedJson& tools, bool several,
                    bool or_text) {
  if (!syntax.calls) {
    fail<UsageError>(
        "the model's chat template has no tool calls that can be read; pass one that has with "
        "--chat-template");
  }
  Calls calls(syntax, *syntax.calls, tools, several);
  return or_text ? std::move(calls).or_text() : std::move(calls).forced();
}

}  // namespace pd::grammar
