#include "server/logprobs.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/utf8.h"
#include "server/api_error.h"

namespace pd::server {
namespace {

OrderedJson chat_logprob(const Tokenizer& tokenizer, Token id, float logprob) {
  const std::string bytes = tokenizer.token_bytes(id);
  return {{"token", bytes},
          {"logprob", logprob},
          {"bytes", std::vector<unsigned char>(bytes.begin(), bytes.end())}};
}

// A plain completion's tokens are keys, so parts of characters must stay apart from one another.
std::string token_key(const Tokenizer& tokenizer, Token id) {
  std::string bytes = tokenizer.token_bytes(id);
  if (valid_utf8_prefix(bytes) == bytes.size()) return bytes;
  std::string escaped = "bytes:";
  for (const unsigned char byte : bytes) escaped += fmt::format("\\x{:02x}", byte);
  return escaped;
}

std::size_t count_characters(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](unsigned char byte) { return (byte & 0xC0) != 0x80; });
}

}  // namespace

void Logprobs::add(OutputToken token) {
  const bool is_scored = !token.top.empty();
  token.top.resize(std::min(token.top.size(), top_));
  const std::size_t characters = count_characters(tokenizer_.token_bytes(token.id));
  entries_.push_back({std::move(token), is_scored, characters_});
  characters_ += characters;
}

OrderedJson Logprobs::take() { return json_of(std::exchange(entries_, {})); }

void Logprobs::write(const Sink& sink) const {
  constexpr std::size_t kBatch = 64;
  const OrderedJson shape = json_of({});
  const char* opening = "{";
  for (const auto& [key, empty] : shape.items()) {
    sink(fmt::format("{}\"{}\":{}", std::exchange(opening, ","), key,
                     empty.is_array() ? "[" : "null"));
    if (!empty.is_array()) continue;
    for (std::size_t first = 0; first < entries_.size(); first += kBatch) {
      const auto batch =
          std::span(entries_).subspan(first, std::min(kBatch, entries_.size() - first));
      const std::string array = json_text(json_of(batch)[key]);
      if (first > 0) sink(",");
      sink(std::string_view(array).substr(1, array.size() - 2));
    }
    sink("]");
  }
  sink("}");
}

OrderedJson Logprobs::json_of(std::span<const Entry> entries) const {
  const OrderedJson none = OrderedJson::array();
  OrderedJson all = for_chat_ ? OrderedJson{{"content", none}, {"refusal", nullptr}}
                              : OrderedJson{{"tokens", none},
                                            {"token_logprobs", none},
                                            {"top_logprobs", none},
                                            {"text_offset", none}};
  for (const auto& [token, is_scored, offset] : entries) {
    if (for_chat_) {
      OrderedJson& entry =
          all["content"].emplace_back(chat_logprob(tokenizer_, token.id, token.logprob));
      OrderedJson& top = entry["top_logprobs"] = none;
      for (const auto [id, logprob] : token.top)
        top.push_back(chat_logprob(tokenizer_, id, logprob));
      continue;
    }
    all["tokens"].push_back(token_key(tokenizer_, token.id));
    all["token_logprobs"].push_back(is_scored ? OrderedJson(token.logprob) : OrderedJson());
    OrderedJson& top = all["top_logprobs"].emplace_back();
    for (const auto [id, logprob] : token.top) top.emplace(token_key(tokenizer_, id), logprob);
    if (is_scored) top.emplace(token_key(tokenizer_, token.id), token.logprob);
    all["text_offset"].push_back(offset);
  }
  return all;
}

}  // namespace pd::server
