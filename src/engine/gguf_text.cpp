#include "engine/gguf_text.h"

#include <array>
#include <nlohmann/json.hpp>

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

// All but the lists.
TokenList read_settings(const Metadata& metadata) {
  return {.name = metadata.text("general.name").value_or(""),
          .model = metadata.text(kModel).value_or(""),
          .pre = metadata.text("tokenizer.ggml.pre").value_or(""),
          .bos = special_token(metadata, "bos"),
          .eos = special_token(metadata, "eos"),
          .unknown = special_token(metadata, "unknown"),
          .add_bos = metadata.flag("tokenizer.ggml.add_bos_token"),
          .add_eos = metadata.flag("tokenizer.ggml.add_eos_token"),
          .add_space_prefix = metadata.flag("tokenizer.ggml.add_space_prefix"),
          .nfc = metadata.flag("tokenizer.ggml.normalizer.nfc")};
}

TokenList read_token_list(const Metadata& metadata) {
  for (const char* key :
       {"tokenizer.ggml.remove_extra_whitespaces", "tokenizer.ggml.normalizer.lowercase",
        "tokenizer.ggml.normalizer.strip_accents"}) {
    if (metadata.flag(key) == true) metadata.refuse(key, "use another model");
  }
  TokenList list = read_settings(metadata);
  // For SentencePiece, add_space_prefix decides.
  constexpr std::string_view kScheme = "tokenizer.ggml.metaspace.prepend_scheme";
  if (list.model != "llama" && metadata.text(kScheme).value_or("never") != "never") {
    metadata.refuse(kScheme, "use the model's safetensors release");
  }
  list.tokens = metadata.texts(kTokens);
  list.scores = metadata.numbers("tokenizer.ggml.scores");
  list.merges = metadata.texts("tokenizer.ggml.merges");
  constexpr std::string_view kTypes = "tokenizer.ggml.token_type";
  for (const float type : metadata.numbers(kTypes)) {
    // 0 is "undefined", which is as good as normal.
    if (!(type >= 0 && type <= 6)) metadata.reject(kTypes, "a list of numbers from 0 to 6");
    list.kinds.push_back(static_cast<TokenList::Kind>(std::max(1, static_cast<int>(type))));
  }
  return list;
}

// Calls `make`, and puts the file's name before any error.
template <class Make>
auto naming(const File& file, const Make& make) {
  try {
    return make();
  } catch (const Error& error) {
    fail("{}: {}", file.name(), error.what());
  }
}

// Whether the template opens a prompt with BOS. To mention it proves nothing, since some write it
// only between turns.
bool writes_bos(ChatTemplate::Sources sources, const std::string& source, const std::string& bos) {
  if (source.find("bos_token") == source.npos && source.find(bos) == source.npos) return false;
  sources.templates = {{"default", source}};
  const std::optional<ChatTemplate> trial = ChatTemplate::from_sources(sources);
  bool rendered = false;
  for (const char* chat :
       {R"([{"role": "user", "content": "a"}])",
        R"([{"role": "system", "content": "a"}, {"role": "user", "content": "b"}])"}) {
    try {
      const std::string prompt =
          trial ? trial->render(parse_ordered_json(chat, "a trial")).text() : "";
      const std::size_t at = prompt.find(bos);
      if (at != prompt.npos && at <= prompt.find_first_not_of(" \t\r\n")) return true;
      rendered = true;
    } catch (const Error&) {
      continue;  // It may take no system message, or need tools.
    }
  }
  return !rendered;
}

ChatTemplate::Sources read_sources(const File& file) {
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
  // llama.cpp adds BOS to a rendered prompt that lacks it, and templates in GGUF files count on
  // that.
  const auto bos = sources.special_tokens.find("bos_token");
  const bool wants_bos = bos != sources.special_tokens.end() && !bos->second.empty() &&
                         adds_bos(read_settings(metadata));
  for (const auto& [name, key] : {std::pair{"default", "tokenizer.chat_template"},
                                  {"tool_use", "tokenizer.chat_template.tool_use"}}) {
    std::string source(metadata.text(key).value_or(""));
    if (source.empty()) continue;
    if (wants_bos && !writes_bos(sources, source, bos->second)) source.insert(0, "{{ bos_token }}");
    sources.templates[name] = std::move(source);
  }
  return sources;
}

}  // namespace

bool has_tokenizer(const File& file) {
  return read_checked(file, [&] {
    const std::string_view model = file.metadata().text(kModel).value_or("none");
    return model != "none" && model != "no_vocab";
  });
}

Tokenizer read_tokenizer(const File& file) {
  if (!has_tokenizer(file)) {
    fail("{} has no tokenizer; give the prompt as token ids, with --ids", file.name());
  }
  TokenizerDescription description = read_checked(file, [&] {
    const TokenList list = read_token_list(file.metadata());
    return naming(file, [&] { return describe(list); });
  });
  file.release_header();
  return naming(file, [&] { return Tokenizer(std::move(description)); });
}

std::optional<ChatTemplate> read_chat_template(const File& file,
                                               const std::filesystem::path& replacement) {
  const ChatTemplate::Sources sources = read_checked(file, [&] { return read_sources(file); });
  file.release_header();
  return ChatTemplate::from_sources(sources, replacement);
}

}  // namespace pd::gguf
