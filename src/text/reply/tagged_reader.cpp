// Arguments that stand between tags. A string has no quotes there, so a value's type comes from the
// tool's schema, and a value ends only where the rest of the call fits too.

#include <algorithm>
#include <optional>
#include <utility>

#include "text/reply/call_reader.h"
#include "text/reply/json_types.h"
#include "text/reply/value_reader.h"

namespace pd {
namespace {

constexpr std::string_view kDataOpen = "<![CDATA[";
constexpr std::string_view kDataClose = "]]>";

unsigned type_of_scalar(std::string_view json) {
  return json == "null"                      ? kNull
         : json == "true" || json == "false" ? kBoolean
                                             : kInteger | kFraction;
}

// One value, from its text to JSON.
class TaggedValue {
 public:
  explicit TaggedValue(unsigned types) : types_(types) {}

  void add(std::string_view text, std::string& out) {
    for (const char byte : text) {
      held_ += byte;
      if (form_ == Form::kUnknown) choose_form(out);
      if (form_ == Form::kText) append_escaped(std::exchange(held_, {}), out);
    }
    if (form_ == Form::kStructure) held_.erase(0, structure_.read(held_, out));
  }

  void finish(std::string& out) {
    if (form_ == Form::kStructure) return finish_structure(structure_, held_, out);
    if (form_ == Form::kText) return void(out += '"');
    const std::string_view text = trim_end(trim_start(held_));
    std::string json(scalar_json(text));
    if (!json.empty() && (types_ & kString) != 0 && (types_ & type_of_scalar(json)) == 0)
      json.clear();
    if (form_ == Form::kEither &&
        (structure_.read(text, json) < text.size() || !structure_.done() || structure_.mended()))
      json.clear();
    if (text.empty() && (types_ & kString) == 0) json = "null";
    if (json.empty()) {
      json = '"';
      append_escaped(
          held_.starts_with(kDataOpen) && held_.ends_with(kDataClose)
              ? held_.substr(kDataOpen.size(), held_.size() - kDataOpen.size() - kDataClose.size())
              : held_,
          json);
      json += '"';
    }
    out += json;
  }

 private:
  // The last two are kept until the value ends.
  enum class Form { kUnknown, kText, kStructure, kEither, kData };

  static void finish_structure(ValueReader& reader, const std::string& rest, std::string& out) {
    // Whatever is open, one of these closes it.
    for (const std::string& ending : {rest + "      </", std::string("\"</"), std::string("'</")})
      reader.read(ending, out);
  }

  void choose_form(std::string& out) {
    constexpr std::size_t kMaxScalarBytes = 64;
    const std::string_view text = trim_end(trim_start(held_));
    const bool may_be_text = (types_ & kString) != 0;
    if (kDataOpen.starts_with(held_)) {
      if (held_ == kDataOpen) form_ = Form::kData;
    } else if (text == "[" || text == "{") {
      const bool fits = (types_ & (text == "[" ? kArray : kObject)) != 0;
      form_ = !may_be_text ? Form::kStructure : fits ? Form::kEither : Form::kText;
    } else if (types_ == kString || held_.size() > kMaxScalarBytes ||
               text.find_first_not_of("-+.0123456789EeTtruFfalsNno") != text.npos) {
      form_ = Form::kText;
    }
    if (form_ == Form::kText) out += '"';
  }

  unsigned types_;
  Form form_ = Form::kUnknown;
  std::string held_;
  ValueReader structure_;
};

class TaggedReader final : public CallReader {
 public:
  TaggedReader(const CallSyntax& syntax, const ToolTable::Entry& tool)
      : syntax_(syntax), named_(tool) {
    const std::vector<Pattern> usual = {syntax.text_key, syntax.any_key, syntax.close};
    after_name_ = usual;
    for (const Pattern& next : usual) after_value_.push_back(syntax.value_close + next);
    // Models forget the last value's closing tag.
    if (units_of(syntax.close).size() > 1) after_value_.push_back(syntax.close);
    for (const Pattern& pattern : after_value_) first_bytes_ += trim_start(pattern).front();
  }

  Status read(std::string_view& text, std::string& arguments) override {
    while (true) {
      if (std::exchange(at_lead_, false) && !skip_lead(text)) return Status::kReading;
      const auto [at, which, found] = find_boundary(text);
      if (!value_ && found.status == Match::kNo) return Status::kNotACall;
      if (value_) add_to_value(text, at, found.status == Match::kYes, arguments);
      if (found.status != Match::kYes) return Status::kReading;

      const bool first = !std::exchange(certain_, true);
      const bool closes = which >= 2;
      arguments += first ? "{" : closes ? "" : ", ";
      text.remove_prefix(found.length);
      if (closes) {
        arguments += '}';
        return Status::kClosed;
      }
      arguments += '"';
      append_escaped(found.key, arguments);
      arguments += "\": ";
      value_.emplace(types_of(found.key, which == 0));
      at_lead_ = true;
    }
  }

  const ToolTable::Entry* tool() const override { return certain_ ? &named_ : nullptr; }

 private:
  struct Boundary {
    std::size_t at = 0;
    std::size_t which = 0;  // a string's key, another value's, or from 2 on the call's close
    Match found;
  };

  Boundary find_boundary(std::string_view text) const {
    const std::vector<Pattern>& patterns = value_ ? after_value_ : after_name_;
    for (std::size_t at = 0; !value_ || (at = text.find_first_of(first_bytes_, at)) != text.npos;
         ++at) {
      for (std::size_t which = 0; which < patterns.size(); ++which) {
        const Match found = match(patterns[which], text.substr(at));
        if (found.status != Match::kNo) return {at, which, found};
      }
      if (!value_) break;
    }
    return {text.size()};
  }

  // False if it cannot tell yet.
  bool skip_lead(std::string_view& text) {
    const std::string_view lead = syntax_.value_lead;
    at_lead_ = text.size() < lead.size() && lead.starts_with(text);
    if (text.starts_with(lead)) text.remove_prefix(lead.size());
    return !at_lead_;
  }

  // Takes the first `length` bytes, but for what may turn out to be the value's trail.
  void add_to_value(std::string_view& text, std::size_t length, bool is_last,
                    std::string& arguments) {
    const std::string_view part = text.substr(0, length);
    std::string_view trail = syntax_.value_trail;
    while (!part.ends_with(trail)) trail = is_last ? "" : trail.substr(0, trail.size() - 1);
    value_->add(part.substr(0, length - trail.size()), arguments);
    text.remove_prefix(is_last ? length : length - trail.size());
    if (is_last) value_->finish(arguments);
  }

  // Where the tags tell strings from other values, they settle what the schema leaves open.
  unsigned types_of(std::string_view key, bool as_text) const {
    const unsigned types = named_.types_of(key);
    const unsigned told = types & (as_text ? kString : ~kString);
    return syntax_.text_key != syntax_.any_key && told != 0 ? told : types;
  }

  const CallSyntax& syntax_;
  const ToolTable::Entry& named_;
  std::vector<Pattern> after_name_, after_value_;
  std::string first_bytes_;

  bool certain_ = false;
  bool at_lead_ = false;
  std::optional<TaggedValue> value_;
};

}  // namespace

std::unique_ptr<CallReader> make_tagged_reader(const CallSyntax& syntax,
                                               const ToolTable::Entry& tool) {
  return std::make_unique<TaggedReader>(syntax, tool);
}

}  // namespace pd
