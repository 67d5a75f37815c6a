#include "text/tokenizer/tokenizer_json.h"

#include <algorithm>
#include <charconv>
#include <functional>
#include <nlohmann/json.hpp>
#include <unordered_set>

#include "text/tokenizer/refusals.h"
#include "text/tokenizer/regex.h"
#include "text/tokenizer/tokenizer_document.h"

namespace pd {
namespace {

namespace fs = std::filesystem;
using bpe::excerpt;
using bpe::malformed;
using bpe::unsupported;
using Description = TokenizerDescription;
using Opening = Description::Decoding::Opening;
using Scheme = Description::Metaspace::Scheme;

// A key whose value is null counts as absent.
const Json* find(const Json& object, std::string_view key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

const Json& field(const Json& object, std::string_view key, Json::value_t type) {
  const Json* value = find(object, key);
  if (!value) malformed(fmt::format("{} is missing", excerpt(key)));
  if (value->type() != type) {
    malformed(fmt::format("{} is not the {} it should be", excerpt(key), Json(type).type_name()));
  }
  return *value;
}

const Json& object_at(const Json& object, std::string_view key) {
  return field(object, key, Json::value_t::object);
}

const Json& array_at(const Json& object, std::string_view key) {
  return field(object, key, Json::value_t::array);
}

std::string string_at(const Json& object, std::string_view key) {
  return field(object, key, Json::value_t::string).get<std::string>();
}

bool flag_at(const Json& object, std::string_view key, bool otherwise = false) {
  return find(object, key) ? field(object, key, Json::value_t::boolean).get<bool>() : otherwise;
}

Token to_token(const Json& id) {
  if (!id.is_number_unsigned() || id.get<std::uint64_t>() >= Description::kMaxTokens) {
    malformed(
        fmt::format("a token id is not a whole number from 0 to {}", Description::kMaxTokens - 1));
  }
  return id.get<Token>();
}

// Calls read(type, step) for `step`, or for each step inside it if it is a Sequence.
void for_each_step(const Json* step, const std::string& list,
                   const std::function<void(const std::string&, const Json&)>& read) {
  if (!step) return;
  const std::string type = string_at(*step, "type");
  if (type != "Sequence") return read(type, *step);
  for (const Json& inner : array_at(*step, list)) for_each_step(&inner, list, read);
}

std::string pattern_of(const Json& step, const std::string& kind) {
  const Json& pattern = object_at(step, "pattern");
  if (!find(pattern, kind)) {
    unsupported(fmt::format("a {} step whose pattern is not a {}", string_at(step, "type"), kind));
  }
  return string_at(pattern, kind);
}

void read_model(const Json& model, Description& description) {
  // The oldest files give no type.
  const bool typed = find(model, "type") != nullptr;
  if (typed && string_at(model, "type") != "BPE") {
    unsupported("the tokenizer model " + excerpt(string_at(model, "type")));
  }
  if (!typed && !find(model, "merges")) unsupported("a tokenizer model without merges");
  object_at(model, "vocab");
  array_at(model, "merges");
  if (const Json* dropout = find(model, "dropout"); dropout && *dropout != 0) {
    unsupported("BPE dropout");
  }
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (find(model, affix) && !string_at(model, affix).empty()) unsupported(affix);
  }
  if (find(model, "unk_token")) description.unknown = string_at(model, "unk_token");
  description.fuse_unknown = flag_at(model, "fuse_unk");
  description.byte_fallback = flag_at(model, "byte_fallback");
  description.ignore_merges = flag_at(model, "ignore_merges");
}

Description::AddedToken read_added_token(const Json& entry, Token id) {
  const bool special = flag_at(entry, "special");
  return {.id = id,
          .content = string_at(entry, "content"),
          .special = special,
          .normalized = flag_at(entry, "normalized", !special),
          .single_word = flag_at(entry, "single_word"),
          .lstrip = flag_at(entry, "lstrip"),
          .rstrip = flag_at(entry, "rstrip")};
}

Description::NormalizerStep read_normalizer(const std::string& type, const Json& step) {
  if (type == "NFC") return Description::Nfc{};
  if (type == "Prepend") return Description::Prepend{string_at(step, "prepend")};
  if (type != "Replace") unsupported("the normalizer " + excerpt(type));
  return Description::Replace{pattern_of(step, "String"), string_at(step, "content")};
}

Description::Metaspace read_metaspace(const Json& step) {
  Description::Metaspace metaspace{.mark = string_at(step, "replacement"),
                                   .split = flag_at(step, "split", true)};
  const std::string scheme =
      find(step, "prepend_scheme") ? string_at(step, "prepend_scheme") : "always";
  if (scheme == "never" || !flag_at(step, "add_prefix_space", true)) {
    metaspace.prepend = Scheme::kNever;
  } else if (scheme == "first") {
    metaspace.prepend = Scheme::kFirst;
  } else if (scheme != "always") {
    unsupported("the prepend_scheme " + excerpt(scheme));
  }
  return metaspace;
}

Description::Split read_split(const Json& step) {
  using Join = Description::Split::Join;
  const bool is_literal = find(object_at(step, "pattern"), "String") != nullptr;
  Description::Split split{.pattern = is_literal ? bpe::literal_pattern(pattern_of(step, "String"))
                                                 : pattern_of(step, "Regex")};
  const bool invert = flag_at(step, "invert");  // The gaps count as the matches.
  const std::string behavior = string_at(step, "behavior");
  if (behavior == "Removed") {
    split.keep_matches = invert;
    split.keep_gaps = !invert;
  } else if (behavior == "MergedWithPrevious") {
    split.join = invert ? Join::kMatchAndGap : Join::kGapAndMatch;
  } else if (behavior == "MergedWithNext") {
    split.join = invert ? Join::kGapAndMatch : Join::kMatchAndGap;
  } else if (behavior == "Contiguous") {
    split.join = Join::kMatches;
  } else if (behavior != "Isolated") {
    unsupported("the Split behavior " + excerpt(behavior));
  }
  return split;
}

Description::PreTokenizerStep read_pre_tokenizer(const std::string& type, const Json& step) {
  if (type == "Split") return read_split(step);
  if (type == "Metaspace") return read_metaspace(step);
  if (type == "Digits") return Description::Digits{flag_at(step, "individual_digits")};
  if (type != "ByteLevel") unsupported("the pre-tokenizer " + excerpt(type));
  return Description::ByteLevel{.add_prefix_space = flag_at(step, "add_prefix_space"),
                                .gpt2_split = flag_at(step, "use_regex", true)};
}

void read_post_processor(const std::string& type, const Json& step, Description& description) {
  if (type == "ByteLevel") return;  // It changes only offsets.
  if (type != "TemplateProcessing") unsupported("the post-processor " + excerpt(type));
  if (!description.prefix.empty() || !description.suffix.empty()) {
    unsupported("a second TemplateProcessing");
  }
  int texts = 0;
  for (const Json& piece : array_at(step, "single")) {
    if (find(piece, "Sequence")) {
      ++texts;
      continue;
    }
    const std::string name = string_at(object_at(piece, "SpecialToken"), "id");
    for (const Json& id : array_at(object_at(object_at(step, "special_tokens"), name), "ids")) {
      (texts == 0 ? description.prefix : description.suffix).push_back(to_token(id));
    }
  }
  if (texts != 1) unsupported("a TemplateProcessing that does not hold the text exactly once");
}

// A decoder is taken only in the orders that can be streamed token by token.
Description::Decoding read_decoder(const Json* decoder) {
  if (!decoder) return {.spaced = true, .opening = Opening::kDropSpace};
  Description::Decoding decoding;
  std::string previous;
  for_each_step(decoder, "decoders", [&](const std::string& type, const Json& step) {
    if (type == "ByteLevel" && previous.empty()) {
      decoding.byte_level = true;
    } else if (type == "Metaspace" && previous.empty()) {
      const Description::Metaspace metaspace = read_metaspace(step);
      decoding.mark = metaspace.mark;
      if (metaspace.prepend != Scheme::kNever) decoding.opening = Opening::kDropMarks;
    } else if (type == "Replace" && previous.empty() && string_at(step, "content") == " ") {
      decoding.mark = pattern_of(step, "String");
    } else if (type == "ByteFallback" && previous != "Fuse" && previous != "Strip" &&
               !decoding.byte_level) {
      decoding.byte_fallback = true;
    } else if (type == "Strip" && previous == "Fuse" && decoding.opening == Opening::kKeep &&
               !decoding.byte_level) {
      const Json& start = field(step, "start", Json::value_t::number_unsigned);
      const Json& stop = field(step, "stop", Json::value_t::number_unsigned);
      if (string_at(step, "content") != " " || start > 1 || stop != 0) {
        unsupported("a Strip decoder that takes more than one leading space");
      }
      if (start == 1) decoding.opening = Opening::kDropSpace;
    } else if (type != "Fuse") {
      unsupported(fmt::format("the decoder {}{}", excerpt(type),
                              previous.empty() ? "" : " after " + excerpt(previous)));
    }
    previous = type;
  });
  return decoding;
}

void read_steps(const Json& root, Description& description) {
  read_model(object_at(root, "model"), description);
  if (find(root, "added_tokens")) {
    for (const Json& entry : array_at(root, "added_tokens")) {
      const Token id = to_token(field(entry, "id", Json::value_t::number_unsigned));
      description.added_tokens.push_back(read_added_token(entry, id));
    }
  }
  for_each_step(find(root, "normalizer"), "normalizers", [&](const auto& type, const Json& step) {
    description.normalizers.push_back(read_normalizer(type, step));
  });
  for_each_step(find(root, "pre_tokenizer"), "pretokenizers",
                [&](const auto& type, const Json& step) {
                  description.pre_tokenizers.push_back(read_pre_tokenizer(type, step));
                });
  for_each_step(
      find(root, "post_processor"), "processors",
      [&](const auto& type, const Json& step) { read_post_processor(type, step, description); });
  description.decoding = read_decoder(find(root, "decoder"));
}

// Some fine-tuned models list their new tokens only in the config.
void read_further_tokens(const Json& config, Description& description) {
  if (!find(config, "added_tokens_decoder")) return;
  std::unordered_set<Token> known;
  for (const auto& token : description.added_tokens) known.insert(token.id);
  for (const auto& [key, entry] :
       object_at(config, "added_tokens_decoder").get_ref<const Json::object_t&>()) {
    std::uint64_t number = Description::kMaxTokens;
    std::from_chars(key.data(), key.data() + key.size(), number);
    const Token id = to_token(number);
    if (!known.contains(id)) description.added_tokens.push_back(read_added_token(entry, id));
  }
}

void read_eos(const Json& config, Description& description) {
  const Json* eos = find(config, "eos_token");
  if (!eos || description.eos) return;
  const std::string content =
      eos->is_object() ? string_at(*eos, "content") : string_at(config, "eos_token");
  if (content.empty()) return;
  const auto& added = description.added_tokens;
  const auto& vocabulary = description.vocabulary;
  if (const auto token = std::ranges::find(added, content, &Description::AddedToken::content);
      token != added.end()) {
    description.eos = token->id;
  } else if (const auto word = std::ranges::find(vocabulary, content); word != vocabulary.end()) {
    description.eos = static_cast<Token>(word - vocabulary.begin());
  }
}

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

// Runs `read`, and puts the file's name before any complaint.
void reading(const fs::path& path, const std::function<void()>& read) {
  try {
    read();
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

[[noreturn]] void refuse_folder(const fs::path& folder) {
  for (const char* other : {"tokenizer.model", "tekken.json", "vocab.json"}) {
    if (!is_there(folder / other)) continue;
    fail(
        "{} has {} but no tokenizer.json; make one with transformers: "
        "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)",
        folder.string(), other);
  }
  fail("{} has no tokenizer.json; check the path, or copy the file from the model's repository",
       folder.string());
}

}  // namespace

TokenizerDescription read_tokenizer_json(const fs::path& folder) {
  const fs::path path = folder / "tokenizer.json";
  if (!is_there(path)) refuse_folder(folder);
  Description description;
  const Json root = bpe::read_tokenizer_document(path, description);
  reading(path, [&] { read_steps(root, description); });

  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (!is_there(folder / name)) continue;
    const Json config = read_json_object(folder / name);
    reading(folder / name, [&] {
      read_further_tokens(config, description);
      read_eos(config, description);
    });
  }
  return description;
}

}  // namespace pd
