#pragma once

#include <span>
#include <string>

#include "server/fields.h"
#include "server/served_model.h"

// What the three chat protocols read alike. All of these throw ApiError.
namespace pd::server {

inline constexpr std::size_t kMaxMessages = 50'000;
inline constexpr std::size_t kMaxParts = 10'000;  // of one message: its texts, or its calls
inline constexpr std::size_t kMaxTools = 4096;
inline constexpr std::size_t kMaxNameBytes = 1024;
inline constexpr std::size_t kMaxIdBytes = 64 << 10;  // some gateways keep a signature in one

// What a template is given in any shape: tools, calls' arguments and variables. Each value costs it
// some hundred bytes.
class ValueBudget {
 public:
  void spend(const OrderedJson& json, const Field& field) {
    if (++spent_ > kMost) {
      field.refuse(fmt::format(
          "is too large: tools, calls and template variables may hold {} JSON values in all",
          kMost));
    }
    if (!json.is_structured()) return;
    for (const OrderedJson& element : json) spend(element, field);
  }

 private:
  static constexpr int kMost = 250'000;
  int spent_ = 0;
};

void require_chat_template(const ServedModel& model);

// The template's variables so far: `chat_template_kwargs`, which has the last word.
OrderedJson read_template_kwargs(const Field& body, ValueBudget& budget);
void set_effort(OrderedJson& variables, const std::string& effort);

// Templates expect a call's arguments as an object, and OpenAI carries them as text.
OrderedJson read_arguments(const Field& given, ValueBudget& budget);

// From an object with a `name`, and perhaps a `description` and `strict`. `schema` may be absent.
Tool read_flat_tool(const Field& tool, const Field& schema, ValueBudget& budget);
// Only the tools of these names stay callable.
void allow_only(Chat& chat, std::span<const Field> names);
// `choice` is to blame if there is nothing to call.
void require_call(Chat& chat, const Field& choice);

}  // namespace pd::server
