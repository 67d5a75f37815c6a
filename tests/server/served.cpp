#include "server/served.h"

#include <thread>

namespace pd::test {

Json stateful_config(std::string_view name) {
  if (name == "hybrid") {
    return R"({"model_type": "qwen3_5_text", "head_dim": 16,
               "layer_types": ["linear_attention", "full_attention", "linear_attention"],
               "linear_num_key_heads": 1, "linear_num_value_heads": 2,
               "linear_key_head_dim": 8, "linear_value_head_dim": 8})"_json;
  }
  return R"({"model_type": "gemma3_text", "head_dim": 16, "sliding_window": 20,
             "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]})"_json;
}

ByteModel::ByteModel(const Json& changes) {
  Json config = {{"model_type", "llama"},    {"vocab_size", 256},
                 {"hidden_size", 32},        {"intermediate_size", 64},
                 {"num_hidden_layers", 3},   {"num_attention_heads", 2},
                 {"num_key_value_heads", 1}, {"initializer_range", 0.1},
                 {"eos_token_id", kEos},     {"max_position_embeddings", 2'000'000}};
  config.update(changes);
  folder_.write("config.json", config.dump());
  folder_.write("chat_template.jinja", R"(
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}[{{ m.role }}]{{ m.content }}
  {%- for call in m.tool_calls or [] %}{{ '<tool_call>\n' }}{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}{{ '\n</tool_call>' }}{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{% if enable_thinking %}<think>{% endif %}{% endif %})");
}

EngineOptions ByteModel::options() const {
  return {.model = folder_.path(),
          .prefill = "cpu",
          .decode = "cpu",
          .weights = {.random = true},
          .threads = 1};
}

Served::Served(const Change& change, const Json& config) : model_(config) {
  EngineOptions engine = model_.options();
  server::ServerOptions options = {.port = 0};
  change(engine, options);
  authorization_ = fmt::format("Authorization: Bearer {}\r\n", options.api_key);
  server_ = std::make_unique<server::Server>(options);
  server_->serve("bytes", std::make_unique<Responder>(engine));
}

Reply Served::get(std::string_view path, std::string_view headers) const {
  return exchange(port(), http_request("GET", path, {}, headers));
}

Reply Served::post(std::string_view path, const Json& body, std::string_view headers) const {
  return exchange(port(), http_request("POST", path, body.dump(), headers));
}

Json Served::with_defaults(const Json& body) {
  Json all = R"({"prompt": "Hello", "messages": [{"role": "user", "content": "Hello"}],
                 "max_tokens": 8, "temperature": 0, "ignore_eos": true})"_json;
  all.update(body);
  return all;
}

double Served::metric(const std::string& name) const {
  const std::string text = get("/metrics", authorization_).body;
  const std::size_t at = text.find("\n" + name + " ");
  if (at == std::string::npos) fail("there is no metric {}", name);
  return std::stod(text.substr(at + name.size() + 2));
}

void Served::await_metric(const std::string& name, double value) const {
  const auto deadline = Clock::now() + std::chrono::minutes(1);
  while (metric(name) != value) {
    ASSERT_LT(Clock::now(), deadline) << name << " stays at " << metric(name);
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

std::string joined(const std::vector<Json>& events, const char* pointer) {
  std::string text;
  for (const Json& event : events) {
    if (event.is_object()) text += event.value(Json::json_pointer(pointer), "");
  }
  return text;
}

}  // namespace pd::test
