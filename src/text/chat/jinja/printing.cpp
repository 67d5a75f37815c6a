#include "text/chat/jinja/printing.h"

#include <cmath>
#include <numeric>

#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/strings.h"

namespace pd::jinja {
namespace {

std::string real_text(double value) {
  if (std::isnan(value)) return "nan";
  // fmt chooses the same digits as Python, and turns to exponents at the same points.
  std::string text = fmt::format("{}", value);
  return text.find_first_of(".ei") == kNotFound ? text + ".0" : text;
}

void write_quoted(std::string& out, std::string_view text) {
  const char quote = text.find('\'') != kNotFound && text.find('"') == kNotFound ? '"' : '\'';
  out += quote;
  while (!text.empty()) {
    const std::uint32_t code = pop_front(text);
    if (code == '\n' || code == '\r' || code == '\t') {
      append(out, code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t");
    } else if (is_printable(code)) {
      if (code == '\\' || code == static_cast<std::uint32_t>(quote)) out += '\\';
      append(out, encode(code));
    } else {
      append(out, code < 0x100     ? fmt::format("\\x{:02x}", code)
                  : code < 0x10000 ? fmt::format("\\u{:04x}", code)
                                   : fmt::format("\\U{:08x}", code));
    }
  }
  out += quote;
}

void write_repr(std::string& out, const Value& value) {
  if (value.is(Kind::kString)) return write_quoted(out, value.as_string());
  if (value.is(Kind::kUndefined)) return append(out, "Undefined");
  if (value.is(Kind::kMarkup)) {
    out += "Markup(";
    write_quoted(out, value.as_string());
    return append(out, ")");
  }
  const bool dict = value.is(Kind::kDict);
  const bool tuple = value.is(Kind::kTuple);
  if (!dict && !tuple && !value.is(Kind::kList)) return append(out, to_text(value));
  const Values& items = value.items();
  out += dict ? '{' : tuple ? '(' : '[';
  for (std::size_t at = 0; at < items.size(); ++at) {
    if (at > 0) out += ", ";
    write_repr(out, items[at]);
    if (dict) write_repr(out += ": ", value.values()[at]);
  }
  append(out, dict ? "}" : !tuple ? "]" : items.size() == 1 ? ",)" : ")");
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Budget& budget) : style_(style), budget_(budget) {}

  void write(const Value& value, int level) {
    budget_.spend_steps(1);
    if (value.is_string()) {
      write_string(value.as_string());
    } else if (value.is(Kind::kList) || value.is(Kind::kTuple) || value.is(Kind::kDict)) {
      write_container(value, level);
    } else {
      append(out_, scalar_text(value));
    }
  }

  std::string finish() { return std::move(out_); }

 private:
  static std::string scalar_text(const Value& value) {
    if (value.is(Kind::kNone)) return "null";
    if (value.is(Kind::kBool)) return value.is_true() ? "true" : "false";
    if (!value.is_number() && !value.is(Kind::kBigInteger)) value.refuse("a JSON value");
    const std::string text = to_text(value);
    return text == "nan" ? "NaN" : text == "inf" ? "Infinity" : text == "-inf" ? "-Infinity" : text;
  }

  void write_string(std::string_view text) {
    constexpr std::u32string_view kShortened = U"\"\\\b\f\n\r\t";
    out_ += '"';
    while (!text.empty()) {
      const std::uint32_t code = pop_front(text);
      if (const std::size_t at = kShortened.find(code); at != kNotFound) {
        append(out_, std::string{'\\', "\"\\bfnrt"[at]});
      } else if (code >= ' ' && (code < 0x7F || !style_.ascii_only)) {
        append(out_, encode(code));
      } else if (code < 0x10000) {
        append(out_, fmt::format("\\u{:04x}", code));
      } else {
        append(out_, fmt::format("\\u{:x}\\u{:x}", 0xD7C0 + (code >> 10), 0xDC00 + (code & 0x3FF)));
      }
    }
    out_ += '"';
  }

  void write_container(const Value& value, int level) {
    const bool dict = value.is(Kind::kDict);
    const Values& items = value.items();
    std::vector<std::size_t> order(items.size());
    std::iota(order.begin(), order.end(), 0);
    if (dict && style_.sort_keys) order = sorted_order(items, false, budget_);
    out_ += dict ? '{' : '[';
    for (const std::size_t at : order) {
      if (at != order.front()) append(out_, style_.item_separator);
      start_line(level + 1);
      if (dict) {
        write_string(items[at].is_string() ? items[at].as_string() : scalar_text(items[at]));
        append(out_, style_.key_separator);
      }
      write(dict ? value.values()[at] : items[at], level + 1);
    }
    if (!items.empty()) start_line(level);
    out_ += dict ? '}' : ']';
  }

  void start_line(int level) {
    if (!style_.indent) return;
    budget_.spend_bytes(level);
    out_ += '\n';
    for (int at = 0; at < level; ++at) append(out_, *style_.indent);
  }

  const JsonStyle& style_;
  Budget& budget_;
  std::string out_;
};

}  // namespace

std::string to_text(const Value& value) {
  switch (value.kind()) {
    case Kind::kUndefined:
      return "";
    case Kind::kNone:
      return "None";
    case Kind::kBool:
      return value.is_true() ? "True" : "False";
    case Kind::kInteger:
      return std::to_string(value.as_integer());
    case Kind::kFloat:
      return real_text(value.as_real());
    case Kind::kBigInteger:
    case Kind::kString:
    case Kind::kMarkup:
      return value.as_string();
    case Kind::kList:
    case Kind::kTuple:
    case Kind::kDict:
      return to_repr(value);
    default:
      fail("printing a value of type {} is not supported", value.type_name());
  }
}

MarkedText to_marked(const Value& value) {
  if (value.is_string()) return value.as_marked();
  std::string text = to_text(value);  // first, since it bounds the work of origin()
  return {std::move(text), value.origin()};
}

std::string to_repr(const Value& value) {
  std::string out;
  write_repr(out, value);
  return out;
}

std::string to_json(const Value& value, const JsonStyle& style, Budget& budget) {
  JsonWriter writer(style, budget);
  writer.write(value, 0);
  return writer.finish();
}

}  // namespace pd::jinja
