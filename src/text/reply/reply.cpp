#include "text/reply/reply.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "text/reply/call_reader.h"
#include "text/reply/pattern.h"

namespace pd {

using Kind = ReplyDelta::Kind;

// It decides only what the text so far settles, so the pieces' edges cannot matter.
class ReplyParser::State {
 public:
  explicit State(ReplyFormat format)
      : format_(std::move(format)),
        syntax_(*format_.syntax),
        calls_(format_.tools && syntax_.calls ? &*syntax_.calls : nullptr),
        thinking_(format_.starts_thinking) {}

  std::vector<ReplyDelta> push(std::string_view piece) {
    unread_ += piece;
    text_ = unread_;
    while (call_ ? read_call() : read_text()) continue;
    unread_.erase(0, unread_.size() - text_.size());
    return std::exchange(deltas_, {});
  }

  std::vector<ReplyDelta> finish(bool by_the_model) {
    at_end_ = true;
    deltas_ = push({});
    if (call_ && !announced_) emit(Kind::kContent, held_ + unread_);
    if (draft_ && by_the_model) conclude_draft();
    release();
    return std::exchange(deltas_, {});
  }

  bool calls_complete() const { return complete_calls_ > 0 && !call_; }
  bool thinking() const { return thinking_; }

 private:
  // Where the text stands, apart from white space.
  enum class Place { kStart, kAfterMarker, kInText, kAfterArguments, kAfterCall };

  // Both return whether they got further.
  bool read_text() {
    if (text_.empty()) return false;
    if (is_space(text_.front())) {
      read_space();
      return true;
    }
    undecided_ = false;
    if (thinking_ ? read_marker_in_thought() : read_marker()) return true;
    if (undecided_) return false;
    spaces_ += take(1);
    place_ = Place::kInText;
    if (thinking_) keep_drafting();
    if (!draft_) release();
    return true;
  }

  bool read_call() {
    const std::string_view before = text_;
    const CallReader::Status status = call_->read(text_, arguments_);
    if (!announced_) held_ += before.substr(0, before.size() - text_.size());
    if (status == CallReader::Status::kNotACall) {
      emit(Kind::kContent, std::exchange(held_, {}));
      call_.reset();
      place_ = Place::kInText;
      return true;
    }
    if (call_->tool() && !std::exchange(announced_, true))
      deltas_.push_back({Kind::kCallName, call_->tool()->name});
    if (announced_) emit(Kind::kCallArguments, std::exchange(arguments_, {}));
    if (status == CallReader::Status::kReading) return false;
    call_.reset();
    ++complete_calls_;
    place_ = status == CallReader::Status::kClosed ? Place::kAfterCall : Place::kAfterArguments;
    return true;
  }

  void read_space() {
    const bool is_leading = place_ != Place::kInText && (place_ != Place::kStart || thinking_);
    if (is_leading && !draft_) return drop(take(1));
    spaces_ += take(1);
    const bool marker_may_follow = thinking_ || calls_ || syntax_.has_channels ||
                                   (place_ == Place::kStart && format_.may_think);
    if (!marker_may_follow || (place_ == Place::kInText && !thinking_ && format_.eager_spaces))
      release();
  }

  bool read_marker_in_thought() {
    if (place_ == Place::kStart && pass(syntax_.think_open)) return true;
    if (sees(syntax_.think_close)) {
      const std::size_t drafted = trim_end(spaces_).size();
      emit(Kind::kReasoning, spaces_.substr(0, drafted));
      spaces_.erase(0, drafted);
      draft_.reset();
      thinking_ = false;
      return pass(syntax_.think_close);
    }
    if (calls_ && !draft_ && std::ranges::any_of(calls_->openings, [&](const Pattern& opening) {
          return syntax_.interrupts(opening) && sees(opening);
        })) {
      draft_ = std::make_unique<State>(ReplyFormat{format_.syntax, format_.tools, false, false});
      drafted_.clear();
      drafted_bytes_ = 0;
    }
    return false;
  }

  bool read_marker() {
    const bool in_text = place_ == Place::kInText;
    if (place_ == Place::kAfterArguments) {
      if (!calls_->close.empty() && pass(calls_->close, true)) {
        place_ = Place::kAfterCall;
        return true;
      }
    }
    if (place_ == Place::kAfterArguments || place_ == Place::kAfterCall) {
      if (calls_->next && open_call(*calls_->next, !calls_->next->empty())) return true;
      if (pass(calls_->end, true)) return true;
    }
    if (format_.may_think && (place_ == Place::kStart || (syntax_.has_channels && !in_text)) &&
        pass(syntax_.think_open))
      return thinking_ = true;
    if (!in_text && std::ranges::any_of(syntax_.answer_opens,
                                        [&](const Pattern& open) { return pass(open); })) {
      if (syntax_.has_channels) place_ = Place::kInText;
      return true;
    }
    if (calls_) {
      for (const Pattern& opening : calls_->openings) {
        if ((!in_text || syntax_.interrupts(opening)) && open_call(opening, !opening.empty()))
          return true;
      }
      // Some models leave their markers out.
      if (!in_text && calls_->is_object() && open_call("", false)) return true;
    }
    return (syntax_.has_channels && pass(syntax_.think_close, true)) ||
           pass(syntax_.answer_close, true);
  }

  // No later pattern counts while an earlier one may yet fit.
  std::optional<Match> sees(std::string_view pattern) {
    if (undecided_ || pattern.empty()) return std::nullopt;
    const Match found = match(pattern, text_, format_.tools.get());
    undecided_ = found.status == Match::kSoFar && !at_end_;
    return found.status == Match::kYes ? std::optional(found) : std::nullopt;
  }

  // Drops markup. If it `closes` something, so goes as much of it as the reply ends with.
  bool pass(std::string_view pattern, bool closes = false) {
    const std::optional<Match> found = sees(pattern);
    const bool ends_within =
        closes && at_end_ && match(pattern, text_).status == Match::kSoFar &&
        (place_ == Place::kAfterArguments || place_ == Place::kAfterCall || is_marker(text_));
    if (!found && !ends_within) return false;
    drop(std::exchange(spaces_, {}));
    drop(take(found ? found->length : text_.size()));
    place_ = Place::kAfterMarker;
    return true;
  }

  bool open_call(const Pattern& opening, bool is_marked) {
    const std::optional<Match> found = sees(opening.empty() ? "{" : opening);
    if (!found) return false;
    held_ = std::exchange(spaces_, {});
    held_ += take(opening.empty() ? 0 : found->length);
    call_ =
        CallReader::make(*calls_, *format_.tools, found->tool, is_marked || complete_calls_ > 0);
    announced_ = false;
    arguments_.clear();
    return true;
  }

  // Calls in a thought are held back, and read on the side, until something else follows them.
  void keep_drafting() {
    if (!draft_) return;
    const std::string_view fresh = std::string_view(spaces_).substr(drafted_bytes_);
    drafted_bytes_ = spaces_.size();
    for (ReplyDelta& delta : draft_->push(fresh)) drafted_.push_back(std::move(delta));
    if (!drafted_.empty() && drafted_.back().kind == Kind::kContent) draft_.reset();
  }

  void conclude_draft() {
    for (ReplyDelta& delta : draft_->finish(true)) drafted_.push_back(std::move(delta));
    if (!draft_->calls_complete() ||
        std::ranges::count(drafted_, Kind::kContent, &ReplyDelta::kind) > 0)
      return;
    for (const ReplyDelta& delta : drafted_) {
      delta.kind == Kind::kCallName ? deltas_.push_back(delta) : emit(delta.kind, delta.text);
    }
    complete_calls_ = draft_->complete_calls_;
    spaces_.clear();
    thinking_ = false;
  }

  std::string_view take(std::size_t length) {
    const std::string_view taken = text_.substr(0, length);
    text_.remove_prefix(length);
    return taken;
  }

  // What might have been next to a marker was text.
  void release() {
    emit(thinking_ ? Kind::kReasoning : Kind::kContent, std::exchange(spaces_, {}));
  }

  void drop(std::string_view markup) {
    if (format_.gives_markup) emit(Kind::kMarkup, markup);
  }

  void emit(Kind kind, std::string_view text) {
    if (text.empty()) return;
    if (deltas_.empty() || deltas_.back().kind != kind) deltas_.push_back({kind, {}});
    deltas_.back().text += text;
  }

  ReplyFormat format_;
  const ReplySyntax& syntax_;
  const CallSyntax* calls_;  // null to look for none

  std::string unread_;
  std::string_view text_;  // what is left of that, during a push
  bool at_end_ = false;
  bool undecided_ = false;
  bool thinking_;
  Place place_ = Place::kStart;
  std::string spaces_;  // dropped if a marker follows; during a draft, all of that
  std::vector<ReplyDelta> deltas_;

  std::unique_ptr<CallReader> call_;
  bool announced_ = false;
  std::string held_;  // the call from its opening on, until it is certain
  std::string arguments_;
  int complete_calls_ = 0;

  std::unique_ptr<State> draft_;
  std::vector<ReplyDelta> drafted_;
  std::size_t drafted_bytes_ = 0;
};

ReplyParser::ReplyParser(ReplyFormat format) : state_(std::make_unique<State>(std::move(format))) {}
ReplyParser::ReplyParser(ReplyParser&&) noexcept = default;
ReplyParser& ReplyParser::operator=(ReplyParser&&) noexcept = default;
ReplyParser::~ReplyParser() = default;

std::vector<ReplyDelta> ReplyParser::push(std::string_view piece) { return state_->push(piece); }
std::vector<ReplyDelta> ReplyParser::finish(bool by_the_model) {
  return state_->finish(by_the_model);
}
bool ReplyParser::thinking() const { return state_->thinking(); }
bool ReplyParser::calls_complete() const { return state_->calls_complete(); }

}  // namespace pd
