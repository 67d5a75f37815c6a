#include "server/constraint_fields.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "server/refused_fields.h"

namespace pd::server {
namespace {

constexpr std::size_t kMaxAlternatives = 10'000;

Grammar any_object() { return Grammar::json({{"type", "object"}}); }

// vLLM also takes a schema as the text of one.
std::optional<Grammar> read_schema(const Field& schema) {
  const OrderedJson& json = schema.json();
  try {
    return Grammar::json(json.is_string() ? parse_ordered_json(schema.text(), "it") : json);
  } catch (const Error& error) {
    schema.refuse(fmt::format("cannot be used: {}", error.what()));
  }
}

std::optional<Grammar> read_choice(const Field& list) {
  std::vector<std::string> texts;
  for (const Field& text : list.elements(kMaxAlternatives)) texts.push_back(text.text());
  try {
    return Grammar::one_of(texts);
  } catch (const UsageError& error) {
    list.refuse(fmt::format("cannot be used: {}", error.what()));
  }
}

std::optional<Grammar> read_object_flag(const Field& flag) {
  return flag.flag_or(false) ? std::optional(any_object()) : std::nullopt;
}

}  // namespace

std::optional<Grammar> read_response_format(const Field& format) {
  const std::string type = format["type"].text();
  if (type == "text") return std::nullopt;
  if (type != "json_object" && type != "json_schema") {
    format["type"].refuse("must be text, json_object or json_schema");
  }
  const Field schema = format["schema"] ? format["schema"] : format["json_schema"]["schema"];
  if (type == "json_object" && (!schema || schema.json().empty())) return any_object();
  return read_schema(schema);
}

std::optional<Grammar> read_constraint(const Field& body) {
  const Field structured = body["structured_outputs"];
  for (const char* name : {"grammar", "regex", "structural_tag", "whitespace_pattern"}) {
    refuse_unless(structured[name]);
  }
  for (const char* name : {"disable_additional_properties", "disable_any_whitespace"}) {
    refuse_unless(structured[name], "[false]");
  }
  using Read = std::optional<Grammar> (*)(const Field&);
  const std::pair<Field, Read> spellings[] = {{body["response_format"], read_response_format},
                                              {body["json_schema"], read_schema},
                                              {body["guided_json"], read_schema},
                                              {body["guided_choice"], read_choice},
                                              {structured["json"], read_schema},
                                              {structured["choice"], read_choice},
                                              {structured["json_object"], read_object_flag}};
  std::optional<Grammar> constraint;
  for (const auto& [field, read] : spellings) {
    std::optional<Grammar> found = field ? read(field) : std::nullopt;
    if (!found) continue;
    if (constraint) field.refuse("is a second constraint on the answer; keep one");
    constraint = std::move(found);
  }
  return constraint;
}

}  // namespace pd::server
