#include "text/chat/jinja/formatting.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <ctime>

#include "text/chat/jinja/operators.h"
#include "text/chat/jinja/printing.h"
#include "text/chat/jinja/strings.h"

namespace pd::jinja {
namespace {

// Removes the first `size` bytes of `text`, or all of it if it is shorter, and returns them.
std::string_view take(std::string_view& text, std::size_t size) {
  const std::string_view head = text.substr(0, size);
  text.remove_prefix(head.size());
  return head;
}

std::string_view take_while(std::string_view& text, std::string_view allowed) {
  return take(text, text.find_first_not_of(allowed));
}

bool take_if(std::string_view& text, char wanted) {
  return text.starts_with(wanted) && !take(text, 1).empty();
}

std::size_t take_count(std::string_view& text) {
  const std::size_t count = parse_integer(take_while(text, "0123456789"), 10).value_or(0);
  check_size(count);
  return count;
}

// Removes one conversion, such as "-8.2f", from `format` and applies it to `value`.
std::string convert(std::string_view& format, const Value& value, Budget& budget) {
  const std::string_view flags = take_while(format, "-+ 0");
  const auto flagged = [&](char flag) { return flags.find(flag) != kNotFound; };
  const std::size_t width = take_count(format);
  const bool precise = take_if(format, '.');
  const std::size_t precision = precise ? take_count(format) : 6;
  const std::string type = format.empty() ? "" : encode(pop_front(format));
  const bool numeric = type != "s" && type != "r";

  std::string text;
  if (!numeric) {
    text = type == "s" ? to_text(value) : to_repr(value);
    budget.spend_bytes(text.size());
    if (precise) text.resize(byte_offset(text, precision));
  } else if ((type == "d" || type == "i") && !precise) {
    text = std::to_string(truncate(value));
  } else if ((type == "x" || type == "X" || type == "o") && !precise) {
    text = fmt::format(fmt::runtime("{:" + type + "}"), value.as_integer());
  } else if ((type == "f" || type == "e" || type == "g") && precision <= 100) {
    text = fmt::format(fmt::runtime("{:.{}" + type + "}"), value.as_real(), precision);
  } else {
    fail("this form of the conversion '%{}' is not supported", type);
  }
  if (numeric && text[0] != '-') text.insert(0, flagged('+') ? "+" : flagged(' ') ? " " : "");

  const std::size_t padding = width - std::min(width, count_characters(text));
  if (flagged('-')) return text.append(padding, ' ');
  if (numeric && flagged('0')) return text.insert(text.find_first_not_of("+- "), padding, '0');
  return text.insert(0, padding, ' ');
}

}  // namespace

MarkedText format_percent(const MarkedText& whole, const Value& values, Budget& budget) {
  std::string_view format = whole.text();
  const Values items = values.is(Kind::kTuple) ? values.iterate(budget) : Values{values};
  std::size_t used = 0;
  MarkedText out;
  const auto fill = [&](const Value& value) {
    std::string text = convert(format, value, budget);
    append(out, {std::move(text), value.origin()});
  };
  while (true) {
    budget.spend_steps(1);
    append(out, whole.part(take(format, format.find('%'))));
    if (!take_if(format, '%')) break;
    if (format.starts_with('%')) {
      append(out, whole.part(take(format, 1)));
    } else if (take_if(format, '(')) {
      const Value key = Value::literal(std::string(take(format, format.find(')'))));
      const Value* value = find_entry(values, key, budget);
      if (!value || !take_if(format, ')')) fail("no value for '%({})'", key.as_string());
      fill(*value);
    } else {
      if (used == items.size()) fail("not enough values for the format string");
      fill(items[used++]);
    }
  }
  // Python does not count the uses of anything that it could index.
  const bool indexable = values.is(Kind::kDict) || values.is(Kind::kList);
  if (used < items.size() && !indexable) fail("too many values for the format string");
  return out;
}

MarkedText format_braces(const MarkedText& whole, const Arguments& arguments, Budget& budget) {
  std::string_view format = whole.text();
  std::size_t next = 0;
  MarkedText out;
  while (true) {
    budget.spend_steps(1 + arguments.named.size());
    append(out, whole.part(take(format, format.find_first_of("{}"))));
    if (format.empty()) return out;
    const char brace = take(format, 1)[0];
    if (format.starts_with(brace)) {
      append(out, whole.part(take(format, 1)));
      continue;
    }
    const std::string_view field = take(format, format.find('}'));
    if (brace == '}' || !take_if(format, '}')) fail("unmatched brace in a format string");
    if (field.find_first_of(":!.[") != kNotFound) {
      fail("the format field '{{{}}}' is not supported", field);
    }
    const std::size_t index = field.empty() ? next++ : parse_integer(field, 10).value_or(-1);
    const Value* value =
        index < arguments.positional.size() ? &arguments.positional[index] : nullptr;
    for (const auto& [name, named] : arguments.named) {
      if (name == field) value = &named;
    }
    if (!value) fail("no value for the format field '{{{}}}'", field);
    append(out, to_marked(*value));
  }
}

std::string format_now(std::string_view format, Budget& budget) {
  const auto now = std::chrono::system_clock::now();
  const std::time_t seconds = std::chrono::system_clock::to_time_t(now);
  std::tm local{};
  localtime_r(&seconds, &local);
  std::string out;
  while (true) {
    budget.spend_steps(16);
    append(out, take(format, format.find('%')));
    if (!take_if(format, '%')) return out;
    std::string directive = take_if(format, '-') ? "%-" : "%";
    const std::string type = format.empty() ? "%" : encode(pop_front(format));
    directive += type;
    if (type == "f") {
      out += fmt::format("{:06}", now.time_since_epoch() / std::chrono::microseconds(1) % 1000000);
    } else if (type.find_first_of("aAbBcCdDeFgGhHIjklmMnprRsStTuUVwWxXyY%") != kNotFound) {
      std::array<char, 128> text{};
      out.append(text.data(), std::strftime(text.data(), text.size(), directive.c_str(), &local));
    } else if (type != "z" && type != "Z") {  // Python's "now" has no time zone.
      fail("the time format '{}' is not supported", directive);
    }
  }
}

}  // namespace pd::jinja
