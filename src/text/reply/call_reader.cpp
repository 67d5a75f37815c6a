#include "text/reply/call_reader.h"

#include <nlohmann/json.hpp>
#include <optional>

#include "text/reply/value_reader.h"

namespace pd {
namespace {

using Status = CallReader::Status;

// The arguments follow the opening, in brackets.
class BracketsReader final : public CallReader {
 public:
  BracketsReader(const CallSyntax& syntax, const ToolTable::Entry& tool)
      : bracket_(syntax.notation == Notation::kPython ? "(" : "{"),
        named_(tool),
        value_(syntax.quote) {}

  Status read(std::string_view& text, std::string& arguments) override {
    if (!certain_) {
      const Match::Status status = match(bracket_, text).status;
      if (status != Match::kYes) return status == Match::kNo ? Status::kNotACall : Status::kReading;
      certain_ = true;
    }
    text.remove_prefix(value_.read(text, arguments));
    return value_.done() ? Status::kEnded : Status::kReading;
  }

  const ToolTable::Entry* tool() const override { return certain_ ? &named_ : nullptr; }

 private:
  std::string_view bracket_;
  const ToolTable::Entry& named_;
  ValueReader value_;
  bool certain_ = false;
};

// The call is a JSON object. It is certain once it has named a tool and opened its arguments, in
// either order, and under the template's keys or the usual ones.
class ObjectReader final : public CallReader {
 public:
  ObjectReader(const CallSyntax& syntax, const ToolTable& tools, bool has_opening)
      : tools_(tools), has_opening_(has_opening) {
    std::string_view head = std::string_view(syntax.head).substr(1);
    for (std::size_t comma = 0; (comma = head.find(',')) != head.npos;
         head.remove_prefix(comma + 1))
      members_.emplace_back(head.substr(0, comma));
    argument_keys_.emplace_back(head);
  }

  Status read(std::string_view& text, std::string& arguments) override {
    while (true) {
      if (value_) {
        std::string ignored;
        text.remove_prefix(value_->read(text, phase_ == Phase::kRest ? ignored
                                              : is_quoted_           ? quoted_
                                                                     : arguments));
        if (!value_->done()) return Status::kReading;
        value_.reset();
        if (phase_ == Phase::kRest) return Status::kEnded;
        if (is_quoted_ && !unquote(arguments)) return Status::kNotACall;
      }
      if (tool()) {
        phase_ = Phase::kRest;
        value_ = ValueReader::within_object();
      } else if (const std::optional<Status> status = read_member(text, arguments)) {
        return *status;
      }
    }
  }

  const ToolTable::Entry* tool() const override { return has_arguments_ ? named_ : nullptr; }

 private:
  enum class Phase { kBrace, kMembers, kRest };

  // Nothing if it has got further.
  std::optional<Status> read_member(std::string_view& text, std::string& arguments) {
    bool undecided = false;
    const auto takes = [&](std::string_view pattern, std::size_t left = 0) {
      const Match found = undecided ? Match() : match(pattern, text, &tools_);
      undecided |= found.status == Match::kSoFar;
      if (found.status != Match::kYes) return false;
      text.remove_prefix(found.length - left);
      if (found.tool) named_ = found.tool;
      return true;
    };
    const auto stuck = [&] { return undecided ? Status::kReading : Status::kNotACall; };
    if (phase_ == Phase::kBrace) {
      if (!takes("{")) return stuck();
      phase_ = Phase::kMembers;
      return std::nullopt;
    }
    if (takes(",") || std::ranges::any_of(members_, takes)) return std::nullopt;
    if (has_opening_ && named_ && takes("}")) {
      arguments = "{}";
      has_arguments_ = true;
      return Status::kEnded;
    }
    for (const Pattern& key : argument_keys_) {
      if (has_arguments_ || !(has_opening_ || named_)) break;
      has_arguments_ = takes(key + '{', 1);
      is_quoted_ = !has_arguments_ && takes(key + '"', 1);
      if (!has_arguments_ && !is_quoted_) continue;
      value_.emplace();
      return std::nullopt;
    }
    return stuck();
  }

  // Some models write the arguments as a string, as the API has them.
  bool unquote(std::string& arguments) {
    const std::string inner = Json::parse(std::exchange(quoted_, {}));
    ValueReader reader;
    if (!trim_start(inner).starts_with('{')) return false;
    reader.read(inner, arguments);
    return has_arguments_ = reader.done();
  }

  const ToolTable& tools_;
  bool has_opening_;
  std::vector<Pattern> members_ = {"\"name\":\"\1\"", R"("type":"function")", "\"id\":\"\3\""};
  std::vector<Pattern> argument_keys_ = {R"("arguments":)", R"("parameters":)"};

  Phase phase_ = Phase::kBrace;
  const ToolTable::Entry* named_ = nullptr;
  bool has_arguments_ = false;
  bool is_quoted_ = false;
  std::string quoted_;
  std::optional<ValueReader> value_;
};

}  // namespace

std::unique_ptr<CallReader> CallReader::make(const CallSyntax& syntax, const ToolTable& tools,
                                             const ToolTable::Entry* named, bool has_opening) {
  if (syntax.is_object()) return std::make_unique<ObjectReader>(syntax, tools, has_opening);
  if (syntax.notation == Notation::kTagged) return make_tagged_reader(syntax, *named);
  return std::make_unique<BracketsReader>(syntax, *named);
}

}  // namespace pd
