#include "conversation/scripted_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "model/safetensors_writer.h"
#include "text/tokenizer/byte_alphabet.h"

namespace pd::test {
namespace {

constexpr int kBytes = 256;
constexpr int kWidth = 32;  // the hidden size, which bounds a script's length

StoredTensor tensor_of(const std::vector<float>& values, bool is_vector = false) {
  const std::size_t rows = values.size() / kWidth;
  return {is_vector ? std::to_string(kWidth) : fmt::format("{},{}", rows, kWidth),
          {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)},
          "F32"};
}

// The layer adds nothing, so the last token alone decides the next: a step of the script leads to
// the one after it, and any other token to the first. Under a mask, it closes what is open.
std::string weights_for(const std::vector<Token>& steps, int vocab) {
  std::vector<float> embedding(vocab * kWidth);
  std::vector<float> head(vocab * kWidth);
  for (Token token = 0; token < vocab; ++token) {
    const auto step = std::ranges::find(steps, token);
    embedding[token * kWidth + (step == steps.end() ? 0 : step - steps.begin() + 1)] = 1;
  }
  for (const char closer : {'"', ']', '}'}) std::fill_n(&head[closer * kWidth], kWidth, 0.5F);
  for (const char space : {' ', '\n'}) std::fill_n(&head[space * kWidth], kWidth, -0.5F);
  std::fill_n(&head[steps.back() * kWidth], kWidth, 1.F);
  for (std::size_t step = 0; step < steps.size(); ++step) head[steps[step] * kWidth + step] = 6;

  const StoredTensor ones = tensor_of(std::vector(kWidth, 1.F), true);
  StoredTensors tensors = {{"model.embed_tokens.weight", tensor_of(embedding)},
                           {"lm_head.weight", tensor_of(head)},
                           {"model.norm.weight", ones},
                           {"model.layers.0.input_layernorm.weight", ones},
                           {"model.layers.0.post_attention_layernorm.weight", ones}};
  for (const char* name : {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate",
                           "mlp.up", "mlp.down"}) {
    tensors[fmt::format("model.layers.0.{}_proj.weight", name)] =
        tensor_of(std::vector<float>(kWidth * kWidth));
  }
  return SafetensorsFile(tensors).bytes();
}

}  // namespace

const char* const kChatMl = R"(
{%- if tools %}<|im_start|>tools{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role ~ '\n' }}
  {%- if m.role == 'tool' %}<tool_response>{% endif %}
  {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
  {%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}
  {%- if enable_thinking is false %}<think></think>{{ '\n' }}{% endif %}
{%- endif %})";

ScriptedModel::ScriptedModel(const std::vector<std::string>& script, bool thinks,
                             const std::string& chat_template)
    : pieces_{"<|im_start|>", "<|im_end|>",      "<tool_call>",
              "</tool_call>", "<tool_response>", "<table>"} {
  if (thinks) pieces_.insert(pieces_.end(), {"<think>", "</think>"});
  Json added = Json::array();
  for (const std::string& piece : pieces_) {
    added.push_back({{"id", id(piece)},
                     {"content", piece},
                     {"special", piece.starts_with("<|")},
                     {"normalized", false}});
  }
  std::vector<Token> steps;
  for (const std::string& piece : script) {
    if (std::ranges::count(pieces_, piece) == 0) pieces_.push_back(piece);
    steps.push_back(id(piece));
  }
  steps.push_back(id("<|im_end|>"));

  Json vocabulary;
  for (int byte = 0; byte < kBytes; ++byte) {
    vocabulary[bpe::to_byte_alphabet(std::string(1, static_cast<char>(byte)))] = byte;
  }
  for (const std::string& piece : pieces_) vocabulary[bpe::to_byte_alphabet(piece)] = id(piece);
  const Json byte_level = {{"type", "ByteLevel"}, {"add_prefix_space", false}};
  const Json tokenizer = {
      {"added_tokens", added},
      {"pre_tokenizer", byte_level},
      {"decoder", byte_level},
      {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", Json::array()}}}};
  const Json config = {{"model_type", "llama"},        {"vocab_size", vocabulary.size()},
                       {"hidden_size", kWidth},        {"intermediate_size", kWidth},
                       {"num_hidden_layers", 1},       {"num_attention_heads", 1},
                       {"eos_token_id", steps.back()}, {"do_sample", false}};
  folder_.write("tokenizer.json", tokenizer.dump());
  folder_.write("config.json", config.dump());
  folder_.write("chat_template.jinja", chat_template);
  folder_.write("model.safetensors", weights_for(steps, static_cast<int>(vocabulary.size())));
}

EngineOptions ScriptedModel::options() const {
  return {.model = folder_.path(), .prefill = "cpu", .decode = "cpu", .threads = 1};
}

Token ScriptedModel::id(const std::string& piece) const {
  return kBytes + static_cast<Token>(std::ranges::find(pieces_, piece) - pieces_.begin());
}

}  // namespace pd::test
