#include "server/parts_writer.h"

#include "engine/reply_json.h"

namespace pd::server {

void PartsWriter::add(std::size_t /*choice*/, const ReplyDelta& delta) {
  const bool is_name = delta.kind == Kind::kCallName;
  if (!part_ || part_->kind != delta.kind) {
    if (part_) close(*part_, index_++);
    part_ = is_name ? Part{Kind::kCallArguments, delta.text} : Part{delta.kind};
    open(*part_, index_);
  }
  if (is_name) return;
  part_->text += delta.text;
  extend(*part_, index_, delta.text);
}

void PartsWriter::end(std::size_t /*choice*/, const ReplyEnd& end) {
  end_ = &end;
  if (!part_) return;
  part_->is_whole = part_->kind == Kind::kCallArguments
                        ? end.calls_tools
                        : end.answer.outcome.finish == Finish::kStop;
  close(*part_, index_);
}

void PartsWriter::emit(const std::string& type, const OrderedJson& fields) {
  if (!request_.stream) return;
  OrderedJson data = {{"type", type}};
  data.update(fields);
  events_ += fmt::format("event: {}\ndata: {}\n\n", type, json_text(data));
}

void PartsWriter::add_timings_to(OrderedJson& json) const {
  add_plan_and_timings(json, model_.responder->report(request_.prompts.front(), end_->answer));
}

}  // namespace pd::server
