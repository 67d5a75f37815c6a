#include "text/grammar/grammar.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/grammar/calls.h"
#include "text/grammar/compiler.h"
#include "text/grammar/text.h"
#include "text/grammar/validator.h"
#include "text/reply/pattern.h"

namespace pd {

Grammar::Grammar(grammar::Rules rules)
    : rules_(std::make_shared<const grammar::Rules>(std::move(rules))) {}

Grammar Grammar::json(const OrderedJson& schema) {
  grammar::Compiler compiler;
  const int value = compiler.document(*compiler.schemas().read(schema, "#"), grammar::Rules::kEnd);
  const int start = compiler.builder().gap(value);
  return Grammar(std::move(compiler).finish(start));
}

Grammar Grammar::one_of(std::span<const std::string> texts) {
  if (texts.empty()) fail<UsageError>("there is nothing to choose from");
  grammar::Builder build;
  const int start = build.add();
  for (const std::string& text : texts) {
    int node = start;
    for (const char byte : text) node = build.extend(node, byte);
    build.link(node, grammar::Rules::kEnd);
  }
  return Grammar(std::move(build).finish(start));
}

Grammar Grammar::tool_calls(const ReplySyntax& syntax, const OrderedJson& tools, bool several) {
  return Grammar(grammar::compile_calls(syntax, tools, several, false));
}

Grammar Grammar::text_or_tool_calls(const ReplySyntax& syntax, const OrderedJson& tools,
                                    bool several) {
  return Grammar(grammar::compile_calls(syntax, tools, several, true));
}

Grammar Grammar::either(const Grammar& a, const Grammar& b) {
  grammar::Builder build(*a.rules_);
  const int start = build.choice({a.rules_->start, build.include(*b.rules_)});
  return Grammar(std::move(build).finish(start));
}

Grammar Grammar::as_answer(const ReplySyntax& syntax) const {
  if (syntax.answer_opens.empty()) return *this;
  grammar::Builder build(*rules_);
  int start = grammar::markup(build, " " + syntax.answer_opens.front(), rules_->start);
  if (!syntax.has_channels) start = build.choice({start, rules_->start});
  return Grammar(std::move(build).finish(start));
}

Grammar Grammar::after_thinking(const ReplySyntax& syntax, bool already_open) const {
  grammar::Builder build(*rules_);
  const std::string lead(lead_of(syntax.think_close));
  const int close = grammar::markup(build, syntax.think_close.substr(lead.size()), rules_->start);
  int start = grammar::free_text(build, {.exits = {{lead, close}}, .may_end = false});
  if (!already_open)
    start = build.choice({rules_->start, grammar::markup(build, " " + syntax.think_open, start)});
  return Grammar(std::move(build).finish(start));
}

bool Grammar::is_exact() const { return rules_->unchecked.empty(); }

void Grammar::check(std::string_view json, std::string_view tool) const {
  const auto schema = rules_->unchecked.find(tool);
  if (schema == rules_->unchecked.end()) return;
  std::size_t steps = 0;
  if (const auto breach = grammar::find_breach(
          *schema->second, parse_ordered_json(json, "what the model wrote"), steps)) {
    fail(
        "what the model wrote breaks the schema's {}, which can only be checked afterwards; try "
        "again",
        *breach);
  }
}

}  // namespace pd
