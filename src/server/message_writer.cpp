#include "server/messages_api.h"
#include "server/parts_writer.h"

namespace pd::server {
namespace {

// The cached tokens are not among the input tokens.
OrderedJson message_usage(const Usage& usage) {
  return {{"input_tokens", usage.prompt - usage.cached},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached},
          {"output_tokens", usage.output}};
}

class MessageWriter final : public PartsWriter {
 public:
  MessageWriter(const CompletionRequest& request, const ServedModel& model)
      : PartsWriter(request, model) {
    message_ = {{"id", "msg_" + random_id(24)},
                {"type", "message"},
                {"role", "assistant"},
                {"model", model.name},
                {"content", OrderedJson::array()},
                {"stop_reason", nullptr},
                {"stop_sequence", nullptr},
                {"usage", message_usage({.prompt = request.prompts.front().ids.size()})}};
    emit("message_start", {{"message", message_}});
  }

  void finish(const Usage& usage) override {
    const ReplyEnd& end = ending();
    const bool used_all =
        std::cmp_greater_equal(usage.output, *request().settings.options.max_tokens);
    const char* reason = end.answer.outcome.finish != Finish::kStop
                             ? (used_all ? "max_tokens" : "model_context_window_exceeded")
                         : end.calls_tools  ? "tool_use"
                         : end.stop.empty() ? "end_turn"
                                            : "stop_sequence";
    const OrderedJson delta = {
        {"stop_reason", reason},
        {"stop_sequence",
         end.calls_tools || end.stop.empty() ? OrderedJson() : OrderedJson(end.stop)}};
    OrderedJson totals = {{"usage", message_usage(usage)}};
    add_timings_to(totals);
    message_.update(delta);
    message_.update(totals);
    totals["delta"] = delta;
    emit("message_delta", totals);
    emit("message_stop", OrderedJson::object());
  }

  std::string keep_alive() override {
    emit("ping", OrderedJson::object());
    return take_events();
  }

  std::string failure(const ApiError& error) override {
    emit("error", messages_error_json(error));
    return take_events();
  }

  void write_whole(const Sink& sink) const override { sink(json_text(message_)); }

 private:
  void open(const Part& part, std::size_t index) override {
    OrderedJson& block = message_["content"].emplace_back();
    if (part.kind == Kind::kContent) {
      block = {{"type", "text"}, {"text", ""}};
    } else if (part.kind == Kind::kReasoning) {
      block = {{"type", "thinking"}, {"thinking", ""}, {"signature", ""}};
    } else {
      block = {{"type", "tool_use"},
               {"id", "toolu_" + random_id(24)},
               {"name", part.name},
               {"input", OrderedJson::object()}};
    }
    emit("content_block_start", {{"index", index}, {"content_block", block}});
  }

  void extend(const Part& part, std::size_t index, const std::string& text) override {
    if (part.kind == Kind::kContent) emit_delta(index, "text_delta", "text", text);
    if (part.kind == Kind::kReasoning) emit_delta(index, "thinking_delta", "thinking", text);
    if (part.kind == Kind::kCallArguments)
      emit_delta(index, "input_json_delta", "partial_json", text);
  }

  void close(const Part& part, std::size_t index) override {
    OrderedJson& block = message_["content"].back();
    if (part.kind == Kind::kContent) {
      block["text"] = part.text;
    } else if (part.kind == Kind::kReasoning) {
      // Nothing checks it, but some clients do not send back a thought that has none.
      const std::string signature = random_id(24);
      block.update({{"thinking", part.text}, {"signature", signature}});
      emit_delta(index, "signature_delta", "signature", signature);
    } else if (Json::accept(part.text)) {
      block["input"] = parse_ordered_json(part.text, "the model's call");
    }
    emit("content_block_stop", {{"index", index}});
  }

  void emit_delta(std::size_t index, const char* type, const char* key, const std::string& text) {
    emit("content_block_delta", {{"index", index}, {"delta", {{"type", type}, {key, text}}}});
  }

  OrderedJson message_;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_message_writer(const CompletionRequest& request,
                                                 const ServedModel& model) {
  return std::make_unique<MessageWriter>(request, model);
}

OrderedJson messages_error_json(const ApiError& error) {
  constexpr std::pair<int, const char*> kTypes[] = {
      {401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"},
      {413, "request_too_large"},    {429, "rate_limit_error"}, {503, "overloaded_error"}};
  const char* type = error.status >= 500 ? "api_error" : "invalid_request_error";
  for (const auto& [status, name] : kTypes) {
    if (status == error.status) type = name;
  }
  return {{"type", "error"}, {"error", {{"type", type}, {"message", error.what()}}}};
}

}  // namespace pd::server
