#include <ctime>

#include "server/parts_writer.h"
#include "server/responses_api.h"

namespace pd::server {
namespace {

class ResponseWriter final : public PartsWriter {
 public:
  ResponseWriter(const CompletionRequest& request, const ServedModel& model, ResponseStore& store,
                 ResponseContext context)
      : PartsWriter(request, model), store_(store), context_(std::move(context)) {
    response_ = {
        {"id", "resp_" + id_},     {"object", "response"}, {"created_at", std::time(nullptr)},
        {"status", "in_progress"}, {"error", nullptr},     {"incomplete_details", nullptr},
        {"model", model.name},     {"usage", nullptr},     {"output", OrderedJson::array()}};
    response_.update(context_.echoed);
    emit_state("created");
    emit_state("in_progress");
  }

  void finish(const Usage& usage) override {
    const bool is_whole = ending().answer.outcome.finish == Finish::kStop;
    if (!is_whole) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    response_["status"] = is_whole ? "completed" : "incomplete";
    response_["usage"] = {
        {"input_tokens", usage.prompt},
        {"input_tokens_details", {{"cached_tokens", usage.cached}, {"cache_write_tokens", 0}}},
        {"output_tokens", usage.output},
        {"output_tokens_details", {{"reasoning_tokens", usage.reasoning}}},
        {"total_tokens", usage.prompt + usage.output}};
    add_timings_to(response_);
    if (context_.items) store(std::move(*context_.items));
    emit_state(is_whole ? "completed" : "incomplete");
  }

  // Codex gives up on a stream that has had only comments for five minutes.
  std::string keep_alive() override {
    constexpr int kCommentsForAnEvent = 30;
    if (++silences_ % kCommentsForAnEvent != 0) return PartsWriter::keep_alive();
    emit_state("in_progress");
    return take_events();
  }

  std::string failure(const ApiError& error) override {
    response_["status"] = "failed";
    response_["error"] = {{"code", "server_error"}, {"message", error.what()}};
    emit_state("failed");
    return take_events();
  }

  void write_whole(const Sink& sink) const override { sink(json_text(response_)); }

 private:
  static OrderedJson content_of(Kind kind, const std::string& text) {
    if (kind == Kind::kReasoning) return {{"type", "reasoning_text"}, {"text", text}};
    return {{"type", "output_text"},
            {"text", text},
            {"annotations", OrderedJson::array()},
            {"logprobs", OrderedJson::array()}};
  }

  bool is_custom(const Part& part) const {
    return part.kind == Kind::kCallArguments && context_.tools.at(part.name).is_custom;
  }

  void open(const Part& part, std::size_t index) override {
    const auto id = [&](const char* prefix) { return fmt::format("{}_{}{}", prefix, id_, index); };
    const OrderedJson none = OrderedJson::array();
    OrderedJson& item = response_["output"].emplace_back();
    if (part.kind == Kind::kContent) {
      item = {{"id", id("msg")}, {"type", "message"}, {"role", "assistant"}, {"content", none}};
    } else if (part.kind == Kind::kReasoning) {
      item = {{"id", id("rs")}, {"type", "reasoning"}, {"summary", none}, {"content", none}};
    } else {
      const ToolOrigin& tool = context_.tools.at(part.name);
      item = {{"id", id(tool.is_custom ? "ctc" : "fc")},
              {"type", tool.is_custom ? "custom_tool_call" : "function_call"},
              {"call_id", "call_" + random_id(24)},
              {"name", tool.name},
              {tool.is_custom ? "input" : "arguments", ""}};
      if (!tool.space.empty()) item["namespace"] = tool.space;
    }
    item["status"] = "in_progress";
    emit_numbered("output_item.added", {{"output_index", index}, {"item", item}});
    if (part.kind != Kind::kCallArguments)
      emit_about(part, index, "content_part.added", "part", content_of(part.kind, ""));
  }

  void extend(const Part& part, std::size_t index, const std::string& text) override {
    if (!is_custom(part)) emit_about(part, index, stream_of(part) + ".delta", "delta", text);
  }

  void close(const Part& part, std::size_t index) override {
    OrderedJson& item = response_["output"].back();
    const std::string done = stream_of(part) + ".done";
    if (is_custom(part)) {
      item["input"] = Json::accept(part.text) ? Json::parse(part.text).value("input", "") : "";
      emit_about(part, index, stream_of(part) + ".delta", "delta", item["input"]);
      emit_about(part, index, done, "input", item["input"]);
    } else if (part.kind == Kind::kCallArguments) {
      item["arguments"] = part.text;
      emit_about(part, index, done, "arguments", part.text);
    } else {
      item["content"].push_back(content_of(part.kind, part.text));
      emit_about(part, index, done, "text", part.text);
      emit_about(part, index, "content_part.done", "part", item["content"].back());
    }
    item["status"] = part.is_whole ? "completed" : "incomplete";
    emit_numbered("output_item.done", {{"output_index", index}, {"item", item}});
  }

  std::string stream_of(const Part& part) const {
    if (part.kind == Kind::kCallArguments)
      return is_custom(part) ? "custom_tool_call_input" : "function_call_arguments";
    return part.kind == Kind::kContent ? "output_text" : "reasoning_text";
  }

  void emit_about(const Part& part, std::size_t index, const std::string& type, const char* key,
                  const OrderedJson& value) {
    const OrderedJson& item = response_["output"].back();
    OrderedJson fields = {{"item_id", item["id"]}, {"output_index", index}, {key, value}};
    if (part.kind != Kind::kCallArguments) fields["content_index"] = 0;
    if (type.starts_with("output_text")) fields["logprobs"] = OrderedJson::array();
    if (type == "function_call_arguments.done") fields["name"] = item["name"];
    emit_numbered(type, std::move(fields));
  }

  void emit_state(const std::string& type) { emit_numbered(type, {{"response", response_}}); }

  void emit_numbered(const std::string& type, OrderedJson fields) {
    fields["sequence_number"] = sequence_++;
    emit("response." + type, fields);
  }

  void store(std::string items) {
    items.pop_back();
    for (const OrderedJson& item : response_["output"])
      items += (items.size() > 1 ? "," : "") + json_text(item);
    store_.put(response_["id"], {json_text(response_), items + "]"});
  }

  ResponseStore& store_;
  ResponseContext context_;
  std::string id_ = random_id(kResponseIdLength);
  OrderedJson response_;
  int sequence_ = 0;
  int silences_ = 0;
};

}  // namespace

std::unique_ptr<ReplyWriter> make_response_writer(const CompletionRequest& request,
                                                  const ServedModel& model, ResponseStore& store,
                                                  ResponseContext context) {
  return std::make_unique<ResponseWriter>(request, model, store, std::move(context));
}

}  // namespace pd::server
