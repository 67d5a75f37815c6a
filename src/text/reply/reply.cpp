#include "text/reply/reply.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <utility>

#include "base/error.h"
#include "text/chat/chat_template.h"
#include "text/tokenizer/tokenizer.h"

namespace pd {
namespace {

using Kind = ReplyDelta::Kind;

constexpr std::string_view kSpaces = " \t\r\n";

bool is_space(char byte) { return kSpaces.find(byte) != std::string_view::npos; }

// Follows the JSON object of one call. It is certain to be a call once it has named a tool and
// opened its arguments, in either order.
class CallReader {
 public:
  enum class Status { kReading, kNotACall, kClosed, kLeftOpen };  // kLeftOpen: the byte is not its

  // Unless a marker came first, the object must open as a call does and must have arguments.
  CallReader(std::span<const std::string> tools, bool marked) : tools_(tools), marked_(marked) {}

  Status push(char byte) {
    if (depth_ == 0) {
      depth_ = byte == '{';
      return depth_ == 1 || is_space(byte) ? Status::kReading : Status::kNotACall;
    }
    if (!quoted_ && depth_ == 1) {
      if (is_space(byte)) return Status::kReading;
      if (byte == '<' || byte == ']') return certain() ? Status::kLeftOpen : Status::kNotACall;
      if (byte == '}') return close();
      if (byte == ',') return end_member() ? Status::kReading : Status::kNotACall;
      if (byte == ':' && !in_value_) {
        in_value_ = true;
        return Status::kReading;
      }
      in_arguments_ = in_value_ && byte == '{' && !has_arguments_ && is_arguments_key();
      has_arguments_ |= in_arguments_;
    }
    follow(byte);
    (in_arguments_ ? arguments_ : in_value_ ? value_ : key_) += byte;
    return certain() || in_value_ || may_be_key() ? Status::kReading : Status::kNotACall;
  }

  bool certain() const { return name_ != nullptr && has_arguments_; }
  const std::string& name() const { return *name_; }
  std::string take_arguments() { return std::exchange(arguments_, {}); }

 private:
  void follow(char byte) {
    if (std::exchange(escaped_, false)) return;
    if (byte == '"') {
      quoted_ = !quoted_;
    } else if (quoted_) {
      escaped_ = byte == '\\';
    } else {
      depth_ += (byte == '{' || byte == '[') - (byte == '}' || byte == ']');
    }
  }

  bool is_arguments_key() const { return key_ == R"("arguments")" || key_ == R"("parameters")"; }

  bool may_be_key() const {
    const auto begins = [&](std::string_view key) { return key.starts_with(key_); };
    if (begins(R"("name")") || begins(R"("type")")) return true;
    return (marked_ || name_ != nullptr) &&
           (begins(R"("arguments")") || begins(R"("parameters")") || begins(R"("id")"));
  }

  // False if the member shows that this is no call.
  bool end_member() {
    bool fits = certain() || in_arguments_ || key_ == R"("id")" ||
                (key_ == R"("type")" && value_ == R"("function")");
    if (key_ == R"("name")" && name_ == nullptr) {
      const Json name = Json::parse(value_, nullptr, false);
      for (const std::string& tool : tools_) {
        if (name.is_string() && name.get_ref<const std::string&>() == tool) name_ = &tool;
      }
      fits = name_ != nullptr;
    }
    key_.clear();
    value_.clear();
    in_value_ = in_arguments_ = false;
    return fits;
  }

  Status close() {
    if (!end_member()) return Status::kNotACall;
    if (marked_ && !std::exchange(has_arguments_, true)) arguments_ = "{}";
    return certain() ? Status::kClosed : Status::kNotACall;
  }

  std::span<const std::string> tools_;
  bool marked_;
  const std::string* name_ = nullptr;
  std::string key_, value_, arguments_;
  int depth_ = 0;
  bool quoted_ = false, escaped_ = false;
  bool in_value_ = false, in_arguments_ = false, has_arguments_ = false;
};

constexpr std::string_view kProbe = R"({
  "tools": [{"type": "function", "function": {
    "name": "probe_tool", "description": "Probes.",
    "parameters": {"type": "object", "required": ["word"],
                   "properties": {"word": {"type": "string", "description": "A word."}}}}}],
  "messages": [
    {"role": "user", "content": "Go on."},
    {"role": "assistant", "content": "", "tool_calls": [{
      "id": "abc123XYZ", "type": "function",
      "function": {"name": "probe_tool", "arguments": {"word": "probe_word"}}}]}]})";

bool reads_probe(ToolStyle style, std::string_view reply) {
  ReplyParser parser({style, {"probe_tool"}});
  std::string arguments;
  for (const ReplyDelta& delta : parser.push(reply)) {
    if (delta.kind == Kind::kCallArguments) arguments += delta.text;
  }
  std::erase_if(arguments, is_space);
  return arguments == R"({"word":"probe_word"})";
}

}  // namespace

// It takes a byte at a time, so the pieces' edges cannot matter.
class ReplyParser::State {
 public:
  explicit State(ReplyFormat format) : format_(std::move(format)) {
    if (format_.starts_thinking) enter(Phase::kOpening);
  }

  std::vector<ReplyDelta> push(std::string_view piece) {
    for (const char byte : piece) take(byte);
    return std::exchange(deltas_, {});
  }

  std::vector<ReplyDelta> finish() {
    // Part of a closing marker is dropped, as the whole would have been.
    if (phase_ == Phase::kAfterCall && kQwenCallClose.starts_with(partial_)) partial_.clear();
    emit(Kind::kContent, std::exchange(held_, {}));
    release();
    return std::exchange(deltas_, {});
  }

  bool calls_complete() const { return calls_ > 0 && phase_ != Phase::kCall; }

  bool thinking() const {
    return phase_ == Phase::kThinking || (phase_ == Phase::kOpening && format_.starts_thinking);
  }

 private:
  enum class Phase {
    kOpening,    // nothing but whitespace yet
    kThinking,   // up to </think>
    kAnswer,     // nothing but whitespace since </think>
    kContent,    // up to a call's marker
    kCall,       // from there to the end of its object
    kAfterCall,  // nothing but whitespace since
  };

  void take(char byte) {
    if (phase_ == Phase::kCall) return take_in_call(byte);
    if (partial_.empty() && is_space(byte)) {
      if (after_marker_) return drop(std::string(1, byte));
      spaces_ += byte;
      if (markers().front().empty() || (phase_ == Phase::kContent && format_.eager_spaces))
        release();
      return;
    }
    partial_ += byte;
    for (const std::string_view marker : markers()) {
      if (marker == partial_) return take_marker(marker);
      if (marker.starts_with(partial_)) return;
    }
    const bool alone = partial_.size() == 1;
    if (!alone) partial_.pop_back();
    release();
    if (!alone) take(byte);
  }

  // What may come next and is not text; the rest are empty.
  std::array<std::string_view, 3> markers() const {
    if (thinking()) return {kThinkClose, phase_ == Phase::kOpening ? kThinkOpen : ""};
    const std::string_view think = phase_ == Phase::kOpening && format_.may_think ? kThinkOpen : "";
    const bool after_call = phase_ == Phase::kAfterCall;
    switch (format_.tools) {
      case ToolStyle::kQwen:
        return {kQwenCallOpen, after_call ? kQwenCallClose : think};
      case ToolStyle::kMistral:
        return {kMistralCallOpen, after_call ? "," : think, after_call ? "]" : ""};
      case ToolStyle::kLlama3:
        if (phase_ == Phase::kContent || after_call) return {};
        return {kLlama3CallOpen, "{", think};
      case ToolStyle::kNone:
        break;
    }
    return {think};
  }

  void take_marker(std::string_view marker) {
    if (marker == kThinkOpen || marker == kThinkClose) {
      drop(spaces_ + partial_);
      return enter(marker == kThinkOpen ? Phase::kThinking : Phase::kAnswer);
    }
    if (marker == kQwenCallClose || marker == "]") return enter(Phase::kContent);
    held_ = spaces_ + partial_;
    enter(Phase::kCall);
    wants_list_ = marker == kMistralCallOpen;
    call_.emplace(format_.tool_names, marker != "{");
    if (marker == "{") call_->push('{');
  }

  void take_in_call(char byte) {
    using Status = CallReader::Status;
    Status status = Status::kReading;
    if (is_space(byte) || !std::exchange(wants_list_, false) || byte != '[') {
      status = call_->push(byte);
    }
    if (status == Status::kNotACall) {
      emit(Kind::kContent, std::exchange(held_, {}));
      phase_ = Phase::kContent;
      after_marker_ = false;
      return take(byte);
    }
    if (!call_->certain()) {
      held_ += byte;
      return;
    }
    if (!std::exchange(held_, {}).empty()) {
      deltas_.push_back({Kind::kCallName, call_->name()});
      ++calls_;
    }
    emit(Kind::kCallArguments, call_->take_arguments());
    if (status != Status::kReading) enter(Phase::kAfterCall);
    if (status == Status::kLeftOpen) take(byte);
  }

  // Passes a marker.
  void enter(Phase phase) {
    phase_ = phase;
    after_marker_ = true;
    spaces_.clear();
    partial_.clear();
  }

  // What might have been a marker, or next to one, was text.
  void release() {
    emit(thinking() ? Kind::kReasoning : Kind::kContent, spaces_ + partial_);
    if (!partial_.empty()) phase_ = thinking() ? Phase::kThinking : Phase::kContent;
    after_marker_ = false;
    spaces_.clear();
    partial_.clear();
  }

  void drop(const std::string& markup) {
    if (format_.gives_markup) emit(Kind::kMarkup, markup);
  }

  void emit(Kind kind, const std::string& text) {
    if (text.empty()) return;
    if (deltas_.empty() || deltas_.back().kind != kind) deltas_.push_back({kind, {}});
    deltas_.back().text += text;
  }

  ReplyFormat format_;
  Phase phase_ = Phase::kOpening;
  bool after_marker_ = false;
  std::string spaces_;   // dropped if a marker follows
  std::string partial_;  // the start of a marker
  std::string held_;     // a call from its marker on, until it is certain
  std::optional<CallReader> call_;
  bool wants_list_ = false;  // Mistral's bracket has yet to come
  int calls_ = 0;
  std::vector<ReplyDelta> deltas_;
};

ReplyParser::ReplyParser(ReplyFormat format) : state_(std::make_unique<State>(std::move(format))) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

std::vector<ReplyDelta> ReplyParser::push(std::string_view piece) { return state_->push(piece); }
std::vector<ReplyDelta> ReplyParser::finish() { return state_->finish(); }
bool ReplyParser::thinking() const { return state_->thinking(); }
bool ReplyParser::calls_complete() const { return state_->calls_complete(); }

ToolStyle find_tool_style(const ChatTemplate& chat_template) {
  OrderedJson conversation = parse_ordered_json(kProbe, "the probe");
  std::string prompt, whole;
  try {
    whole = chat_template.render(conversation, false).text();
    conversation["messages"].erase(1);
    prompt = chat_template.render(conversation, true).text();
  } catch (const Error&) {
    return ToolStyle::kNone;
  }
  if (prompt.find("probe_tool") == std::string::npos) return ToolStyle::kNone;

  if (opens_thinking(prompt)) prompt.resize(prompt.rfind(kThinkOpen));
  const std::size_t start = std::ranges::mismatch(prompt, whole).in2 - whole.begin();
  for (const ToolStyle style : {ToolStyle::kQwen, ToolStyle::kMistral, ToolStyle::kLlama3}) {
    if (reads_probe(style, std::string_view(whole).substr(start))) return style;
  }
  return ToolStyle::kNone;
}

bool opens_thinking(std::string_view prompt) {
  // Only the template's own ending counts, since a message may hold anything.
  return prompt.substr(0, prompt.find_last_not_of(kSpaces) + 1).ends_with(kThinkOpen);
}

bool closes_thinking(std::string_view prompt) {
  return prompt.substr(0, prompt.find_last_not_of(kSpaces) + 1).ends_with(kThinkClose);
}

std::vector<Token> marker_tokens(const Tokenizer& tokenizer) {
  std::vector<Token> tokens;
  for (const Token token : tokenizer.added_tokens()) {
    if (tokenizer.is_special(token) && std::ranges::count(kMarkers, tokenizer.token_bytes(token))) {
      tokens.push_back(token);
    }
  }
  return tokens;
}

}  // namespace pd
