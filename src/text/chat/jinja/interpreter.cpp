#include "text/chat/jinja/interpreter.h"

#include <map>

#include "text/chat/jinja/filters.h"
#include "text/chat/jinja/globals.h"
#include "text/chat/jinja/loop.h"
#include "text/chat/jinja/methods.h"
#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/predicates.h"
#include "text/chat/jinja/printing.h"
#include "text/chat/jinja/strings.h"

namespace pd::jinja {
namespace {

// The variables of the template, of one round of a loop, of a macro call or of a block.
struct Scope {
  const Scope* parent = nullptr;
  std::map<std::string_view, Value> variables;
  std::vector<std::shared_ptr<Object>> macros;  // They see this scope, so they end with it.

  Value find(std::string_view name) const {
    for (const Scope* scope = this; scope; scope = scope->parent) {
      const auto found = scope->variables.find(name);
      if (found != scope->variables.end()) return found->second;
    }
    return Value::undefined(name);
  }
};

enum class Flow { kNext, kBreak, kContinue };

class Interpreter {
 public:
  int line() const { return line_; }

  MarkedText run(const Node& root, const NamedValues& variables) {
    const Globals globals(budget_);
    Scope scope;
    for (const auto& [name, value] : globals.functions()) scope.variables[name] = value;
    for (const auto& [name, value] : variables) scope.variables[name] = value;
    MarkedText out;
    execute(root, scope, out);
    return out;
  }

 private:
  class Macro : public Object {
   public:
    Macro(Interpreter& interpreter, const Node& node, const Scope& scope)
        : interpreter_(interpreter), node_(node), scope_(scope) {}
    bool callable() const override { return true; }
    Value call(const Arguments& arguments) override {
      return interpreter_.expand(node_, arguments, scope_);
    }

   private:
    Interpreter& interpreter_;
    const Node& node_;
    const Scope& scope_;
  };

  DepthGuard enter(const Node& node) {
    line_ = node.line;
    budget_.spend_bytes(kBytesPerStep + node.name.size());
    return {depth_, kMaxCallDepth, "recursion"};
  }

  Flow execute(const Node& node, Scope& scope, MarkedText& out) {
    const DepthGuard guard = enter(node);
    switch (node.op) {
      case Op::kBlock:
        for (const Node& statement : node.children) {
          if (const Flow flow = execute(statement, scope, out); flow != Flow::kNext) return flow;
        }
        break;
      case Op::kPrint:
        write(evaluate(node[0], scope), out);
        break;
      case Op::kIf:
        for (std::size_t at = 0; at < node.children.size(); at += 2) {
          if (evaluate(node[at], scope).is_true()) return execute(node[at + 1], scope, out);
        }
        break;
      case Op::kFor:
        return run_loop(node, scope, out);
      case Op::kSet:
        assign(node[0], evaluate(node[1], scope), scope);
        break;
      case Op::kWith:
        return run_with(node, scope, out);
      case Op::kMacro:
        scope.macros.push_back(std::make_shared<Macro>(*this, node, scope));
        scope.variables[node.name] = Value::object(scope.macros.back());
        break;
      default:
        return node.op == Op::kBreak ? Flow::kBreak : Flow::kContinue;
    }
    return Flow::kNext;
  }

  void write(const Value& value, MarkedText& out) {
    const MarkedText text = to_marked(value);
    budget_.spend_bytes(value.is_string() ? text.size() : 8 * text.size());
    append(out, text);
  }

  void assign(const Node& target, const Value& value, Scope& scope) {
    const DepthGuard guard = enter(target);
    if (target.op == Op::kName) {
      scope.variables[target.name] = value;
    } else if (target.op == Op::kAttribute) {
      scope.find(target[0].name).as_object()->assign(target.name, value);
    } else {
      const Values items = value.iterate(budget_);
      if (items.size() != target.children.size()) {
        fail("cannot unpack {} values into {} names", items.size(), target.children.size());
      }
      for (std::size_t at = 0; at < items.size(); ++at) assign(target[at], items[at], scope);
    }
  }

  Flow run_loop(const Node& node, const Scope& scope, MarkedText& out) {
    const auto condition = [&](const Value& item) {
      if (node[2].op == Op::kLiteral) return node[2].value.is_true();
      Scope trial{&scope};
      assign(node[0], item, trial);
      return evaluate(node[2], trial).is_true();
    };
    const auto loop =
        std::make_shared<Loop>(evaluate(node[1], scope).iterate(budget_), condition, budget_);
    const Value variable = Value::object(loop);
    // Jinja runs the else block unless a round got to the end of the body.
    bool finished_a_round = false;
    while (const std::optional<Value> item = loop->advance()) {
      Scope round{&scope};
      round.variables["loop"] = variable;
      assign(node[0], *item, round);
      const Flow flow = execute(node[3], round, out);
      if (flow == Flow::kBreak) break;
      finished_a_round |= flow == Flow::kNext;
    }
    Scope otherwise{&scope};
    return finished_a_round ? Flow::kNext : execute(node[4], otherwise, out);
  }

  Flow run_with(const Node& node, const Scope& scope, MarkedText& out) {
    Scope inner{&scope};
    for (const Node& child : node.children) {
      if (child.op == Op::kSet) assign(child[0], evaluate(child[1], scope), inner);
    }
    return execute(node.children.back(), inner, out);
  }

  Value capture(const Node& block, const Scope& scope) {
    Scope inner{&scope};
    MarkedText text;
    execute(block, inner, text);
    return Value::string(std::move(text));
  }

  Value expand(const Node& macro, const Arguments& arguments, const Scope& home) {
    const std::size_t count = macro.children.size() - 1;
    if (arguments.positional.size() > count) {
      fail("'{}' takes at most {} arguments", macro.name, count);
    }
    budget_.spend_steps(count * (1 + arguments.named.size()));
    Scope scope{&home};
    std::size_t named_used = 0;
    for (std::size_t at = 0; at < count; ++at) {
      const Value* passed = at < arguments.positional.size() ? &arguments.positional[at] : nullptr;
      for (const auto& [name, value] : arguments.named) {
        if (passed || name != macro[at].name) continue;
        passed = &value;
        ++named_used;
      }
      scope.variables[macro[at].name] = passed ? *passed : evaluate(macro[at][0], scope);
    }
    if (named_used < arguments.named.size()) fail("'{}' got an unexpected argument", macro.name);
    return capture(macro.children.back(), scope);
  }

  // Only the operations that choose what to evaluate are here, to keep this stack frame small.
  Value evaluate(const Node& node, const Scope& scope) {
    const DepthGuard guard = enter(node);
    switch (node.op) {
      case Op::kLiteral:
        return node.value;
      case Op::kName:
        return scope.find(node.name);
      case Op::kAnd:
      case Op::kOr: {
        Value left = evaluate(node[0], scope);
        if (left.is_true() == (node.op == Op::kOr)) return left;
        return evaluate(node[1], scope);
      }
      case Op::kConditional:
        return evaluate(node[evaluate(node[1], scope).is_true() ? 0 : 2], scope);
      case Op::kCompare:
        return Value::boolean(compare_all(node, scope));
      case Op::kCapture:
        return capture(node[0], scope);
      case Op::kCall:
        return call(node, scope);
      default:
        return combine(node, operands(node, 0, scope));
    }
  }

  // The values of the node's children from `first` on.
  Arguments operands(const Node& node, std::size_t first, const Scope& scope) {
    Arguments result;
    result.positional.reserve(node.children.size());
    for (std::size_t at = first; at < node.children.size(); ++at) {
      const bool named = node[at].op == Op::kNamed;
      Value value = evaluate(named ? node[at][0] : node[at], scope);
      if (named) {
        budget_.spend_bytes(node[at].name.size());
        result.named.emplace_back(node[at].name, std::move(value));
      } else {
        result.positional.push_back(std::move(value));
      }
    }
    line_ = node.line;
    return result;
  }

  bool compare_all(const Node& node, const Scope& scope) {
    Value left = evaluate(node[0], scope);
    for (std::size_t at = 1; at < node.children.size(); ++at) {
      Value right = evaluate(node[at][0], scope);
      if (!compare(node[at].name, left, right, budget_)) return false;
      left = std::move(right);
    }
    return true;
  }

  Value call(const Node& node, const Scope& scope) {
    const bool dotted = node[0].op == Op::kAttribute;
    const Value target = evaluate(dotted ? node[0][0] : node[0], scope);
    const Arguments arguments = operands(node, 1, scope);
    if (dotted) return call_member(target, node[0][1].value, arguments);
    if (target.is(Kind::kMethod))
      return call_member(target.items()[0], target.items()[1], arguments);
    return target.as_object()->call(arguments);
  }

  Value call_member(const Value& receiver, const Value& name, const Arguments& arguments) {
    if (receiver.is(Kind::kObject)) {
      return receiver.as_object()->call_method(name.as_string(), arguments);
    }
    const Value member = get_attribute(receiver, name, budget_);
    if (member.is(Kind::kObject)) return member.as_object()->call(arguments);
    return call_method(receiver, name.as_string(), arguments, budget_);
  }

  Value combine(const Node& node, Arguments arguments) {
    Values& values = arguments.positional;
    switch (node.op) {
      case Op::kList:
      case Op::kTuple:
        return Value::sequence(std::move(values),
                               node.op == Op::kList ? Kind::kList : Kind::kTuple);
      case Op::kDict: {
        Values halves[2];
        for (std::size_t at = 0; at < values.size(); ++at) halves[at % 2].push_back(values[at]);
        return make_dict(halves[0], halves[1], budget_);
      }
      case Op::kAttribute:
        return get_attribute(values[0], values[1], budget_);
      case Op::kItem:
        return get_item(values[0], values[1], budget_);
      case Op::kSlice:
        return get_slice(values[0], values[1], values[2], values[3], budget_);
      case Op::kNot:
        return Value::boolean(!values[0].is_true());
      case Op::kSign:
        if (!values[0].is_number()) values[0].refuse("a number");
        return calculate("*", values[0], Value::integer(node.name == "-" ? -1 : 1), budget_);
      case Op::kArithmetic:
        return calculate(node.name, values[0], values[1], budget_);
      case Op::kConcat: {
        MarkedText text;
        for (const Value& value : values) write(value, text);
        return Value::string(std::move(text));
      }
      default: {
        const Value input = std::move(values[0]);
        values.erase(values.begin());
        if (node.op == Op::kFilter) return apply_filter(node.name, input, arguments, budget_);
        return Value::boolean(apply_test(node.name, input, arguments, budget_));
      }
    }
  }

  Budget budget_;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

MarkedText render(const Node& root, const NamedValues& variables) {
  Interpreter interpreter;
  try {
    return interpreter.run(root, variables);
  } catch (const Raised&) {
    throw;
  } catch (const Error& error) {
    fail("line {}: {}", interpreter.line(), error.what());
  }
}

}  // namespace pd::jinja
