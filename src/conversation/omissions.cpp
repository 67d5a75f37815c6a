#include "conversation/omissions.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace pd {
namespace {

// Digits survive a change of case, and any escaping.
constexpr std::string_view kTagStart = "74310586209";
constexpr int kTagDigits = 7;

std::vector<Omission> put_tags(OrderedJson& messages) {
  std::vector<Omission> parts;
  const auto tag = [&](OrderedJson& text, const Omission& part) {
    text = fmt::format("{}{:0{}}", kTagStart, parts.size(), kTagDigits);
    parts.push_back(part);
  };
  for (std::size_t i = 0; i < messages.size(); ++i) {
    OrderedJson& message = messages[i];
    if (message["content"].get_ref<const std::string&>().find_first_not_of(" \t\r\n") !=
        std::string::npos) {
      tag(message["content"], {i, "content"});
    }
    if (!message.contains("tool_calls")) continue;
    for (OrderedJson& call : message["tool_calls"])
      tag(call["function"]["name"], {i, "tool_calls"});
  }
  return parts;
}

std::vector<bool> find_tags(std::string_view prompt, std::size_t count) {
  std::vector<bool> seen(count);
  for (std::size_t at = prompt.find(kTagStart); at != prompt.npos; at = prompt.find(kTagStart)) {
    prompt.remove_prefix(at + kTagStart.size());
    const std::string_view digits = prompt.substr(0, kTagDigits);
    std::size_t index = SIZE_MAX;
    std::from_chars(digits.data(), digits.data() + digits.size(), index);
    if (index < count) seen[index] = true;
  }
  return seen;
}

}  // namespace

std::vector<Omission> find_omissions(const Dialect& dialect, OrderedJson conversation) {
  const std::vector<Omission> parts = put_tags(conversation["messages"]);
  std::vector<bool> seen;
  try {
    seen = find_tags(dialect.render(std::move(conversation)).text(), parts.size());
  } catch (const Error&) {
    return {};  // either the real texts fail too, or the template reads them
  }
  std::vector<Omission> omitted;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!seen[i]) omitted.push_back(parts[i]);
  }
  return omitted;
}

}  // namespace pd
