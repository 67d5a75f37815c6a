#include "engine/gguf_text.h"

#include <array>

#include "text/tokenizer/token_list.h"

namespace pd::gguf {
namespace {

constexpr std::string_view kModel = "tokenizer.ggml.model";
constexpr std::string_view kTokens = "tokenizer.ggml.tokens";

// SentencePiece's first three tokens need no keys.
std::optional<Token> special_token(const Metadata& metadata, std::string_view role) {
  constexpr std::array<std::string_view, 3> kUsual = {"unknown", "bos", "eos"};
  std::optional<Token> usual;
  for (Token token = 0; token < kUsual.size(); ++token) {
    if (kUsual[token] == role && metadata.text(kModel) == "llama") usual = token;
  }
  return metadata.token(role, usual);
}

TokenList read_token_list(const Metadata& metadata) {
  for (const char* key :
       {"tokenizer.ggml.remove_extra_whitespaces", "tokenizer.ggml.normalizer.lowercase",
        "tokenizer.ggml.normalizer.strip_accents"}) {
    if (metadata.flag(key) == true) metadata.refuse(key, "use another model");
  }
  TokenList list = {.model = metadata.text(kModel).value_or(""),
                    .pre = metadata.text("tokenizer.ggml.pre").value_or(""),
                    .tokens = metadata.texts(kTokens),
                    .scores = metadata.numbers("tokenizer.ggml.scores"),
                    .merges = metadata.texts("tokenizer.ggml.merges"),
                    .bos = special_token(metadata, "bos"),
                    .eos = special_token(metadata, "eos"),
                    .unknown = special_token(metadata, "unknown"),
                    .add_bos = metadata.flag("tokenizer.ggml.add_bos_token"),
                    .add_eos = metadata.flag("tokenizer.ggml.add_eos_token"),
                    .add_space_prefix = metadata.flag("tokenizer.ggml.add_space_prefix"),
                    .nfc = metadata.flag("tokenizer.ggml.normalizer.nfc")};
  constexpr std::string_view kTypes = "tokenizer.ggml.token_type";
  for (const float type : metadata.numbers(kTypes)) {
    // 0 is "undefined", which is as good as normal.
    if (!(type >= 0 && type <= 6)) metadata.reject(kTypes, "a list of numbers from 0 to 6");
    list.kinds.push_back(static_cast<TokenList::Kind>(std::max(1, static_cast<int>(type))));
  }
  return list;
}

// Some exporters strip BOS from a Llama 3 template, and count on the engine to put it back.
void restore_bos(const Metadata& metadata, const std::string& bos, std::string& source) {
  const bool wanted = metadata.text(kModel) == "gpt2" && !bos.empty() &&
                      metadata.flag("tokenizer.ggml.add_bos_token")
                          .value_or(metadata.text("tokenizer.ggml.pre") == "llama-bpe");
  if (wanted && source.find("bos_token") == source.npos && source.find(bos) == source.npos) {
    source.insert(0, "{{ bos_token }}");
  }
}

}  // namespace

bool has_tokenizer(const File& file) {
  const std::string_view model = file.metadata().text(kModel).value_or("none");
  return model != "none" && model != "no_vocab";
}

Tokenizer read_tokenizer(const File& file) {
  if (!has_tokenizer(file)) {
    fail("{} has no tokenizer; give the prompt as token ids, with --ids", file.name());
  }
  const TokenList list = read_token_list(file.metadata());
  try {
    TokenizerDescription description = describe(list);
    file.release_header();
    return Tokenizer(std::move(description));
  } catch (const Error& error) {
    fail("{}: {}", file.name(), error.what());
  }
}

std::optional<ChatTemplate> read_chat_template(const File& file,
                                               const std::filesystem::path& replacement) {
  const Metadata& metadata = file.metadata();
  ChatTemplate::Sources sources = {.file = file.name()};
  const std::vector<std::string_view> tokens = metadata.texts(kTokens);
  for (const auto& [role, variable] : {std::pair{"bos", "bos_token"},
                                       {"eos", "eos_token"},
                                       {"unknown", "unk_token"},
                                       {"padding", "pad_token"}}) {
    const std::optional<Token> id = special_token(metadata, role);
    if (id && *id < tokens.size()) sources.special_tokens[variable] = tokens[*id];
  }
  const auto bos = sources.special_tokens.find("bos_token");
  for (const auto& [name, key] : {std::pair{"default", "tokenizer.chat_template"},
                                  {"tool_use", "tokenizer.chat_template.tool_use"}}) {
    const std::string_view text = metadata.text(key).value_or("");
    if (text.empty()) continue;
    std::string& source = sources.templates[name] = text;
    if (bos != sources.special_tokens.end()) restore_bos(metadata, bos->second, source);
  }
  file.release_header();
  return ChatTemplate::from_sources(sources, replacement);
}

}  // namespace pd::gguf
