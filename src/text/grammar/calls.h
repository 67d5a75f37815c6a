#pragma once

#include "base/json.h"
#include "text/grammar/rules.h"
#include "text/reply/syntax.h"

namespace pd::grammar {

// As Grammar::tool_calls(), or with `or_text` as Grammar::text_or_tool_calls().
Rules compile_calls(const ReplySyntax& syntax, const OrderedJson& tools, bool several,
                    bool or_text);

}  // namespace pd::grammar
