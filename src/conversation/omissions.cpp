#include "conversation/omissions.h"

#include <charconv>

#include "conversation/chat.h"

namespace pd {
namespace {

// Digits survive a change of case, and any escaping.
constexpr std::string_view kTagStart = "74310586209";
constexpr int kTagDigits = 7;

struct Tagged {
  std::size_t message = 0;
  const char* key = "";
  bool beside_calls = false;
  bool seen = false;
};

std::vector<Tagged> put_tags(OrderedJson& messages) {
  std::vector<Tagged> parts;
  const auto tag = [&](OrderedJson& text, const Tagged& part) {
    text = fmt::format("{}{:0{}}", kTagStart, parts.size(), kTagDigits);
    parts.push_back(part);
  };
  for (std::size_t i = 0; i < messages.size(); ++i) {
    OrderedJson& message = messages[i];
    const bool calls = message.contains("tool_calls");
    if (message["content"].get_ref<const std::string&>().find_first_not_of(" \t\r\n") !=
        std::string::npos) {
      tag(message["content"], {i, "content", calls});
    }
    if (!calls) continue;
    for (OrderedJson& call : message["tool_calls"])
      tag(call["function"]["name"], {i, "tool_calls"});
  }
  return parts;
}

void find_tags(std::string_view prompt, std::vector<Tagged>& parts) {
  for (std::size_t at = prompt.find(kTagStart); at != prompt.npos; at = prompt.find(kTagStart)) {
    prompt.remove_prefix(at + kTagStart.size());
    const std::string_view digits = prompt.substr(0, kTagDigits);
    std::size_t index = SIZE_MAX;
    std::from_chars(digits.data(), digits.data() + digits.size(), index);
    if (index < parts.size()) parts[index].seen = true;
  }
}

}  // namespace

std::vector<std::string> check_omissions(const ChatTemplate& chat_template,
                                         OrderedJson conversation) {
  std::vector<Tagged> parts = put_tags(conversation["messages"]);
  try {
    find_tags(chat_template.render(conversation).text(), parts);
  } catch (const Error&) {
    return {};  // it reads the texts, and so it can hardly be leaving them out
  }
  std::vector<std::string> notes;
  for (const Tagged& part : parts) {
    if (part.seen) continue;
    const std::string name = fmt::format("messages[{}].{}", part.message, part.key);
    if (!part.beside_calls) {
      throw ChatError(name,
                      "would be lost, as the model's chat template has no place for it there; "
                      "move it into a user message, or pass another template with --chat-template");
    }
    if (notes.empty()) {
      notes.push_back(fmt::format(
          "the model's chat template leaves out text beside a tool call, as in {}", name));
    }
  }
  return notes;
}

}  // namespace pd
