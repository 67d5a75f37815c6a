#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/types.h"
#include "text/marked_text.h"

namespace pd {

struct TokenizerDescription;

struct EncodeRules {
  bool add_special = false;
  // By id, the least trusted origin that may spell the token. Any may spell those past its end.
  std::span<const Origin> spellers;
  std::size_t limit = SIZE_MAX;  // on the tokens; the work stops soon after it is passed
};

struct Encoded {
  std::vector<Token> ids;
  bool over_limit = false;  // and then there are no ids
  std::size_t dropped = 0;  // characters, or bytes, that the vocabulary cannot spell
};

// Byte-pair encoding, with the results of Hugging Face's `tokenizers`. It never changes once made,
// so any thread may use it, and copies share one set of tables.
class Tokenizer {
 public:
  // Throws Error if the description contradicts itself or holds an unsupported pattern.
  explicit Tokenizer(TokenizerDescription description);

  // Reads tokenizer.json, and tokenizer_config.json and special_tokens_map.json if they are there.
  // Throws Error naming the file.
  static Tokenizer load(const std::filesystem::path& folder);

  // 256 tokens, each the byte of its id, and none special.
  static Tokenizer bytes();

  // Added tokens in the text are always recognised. `add_special` puts the model's BOS and EOS, if
  // it uses any, around the result: pass false for a chat template's output, which has its own.
  // Throws Error if the text is not valid UTF-8 or is over 32 MiB.
  std::vector<Token> encode(std::string_view text, bool add_special) const;
  // The same, but a token that its bytes' origin may not spell is encoded as plain text.
  Encoded encode(const MarkedText& text, const EncodeRules& rules) const;

  // One more than the highest id. A model's embedding table may be longer.
  int size() const;

  std::optional<Token> eos() const;

  bool is_special(Token token) const;
  // Those that are found in a text before it is cut into words, special or not, by rising id.
  std::vector<Token> added_tokens() const;

  // What the token adds to a text, which may be part of a character; "" for an unused id.
  // With `opens_text`, it lacks the space that SentencePiece puts before every text.
  std::string token_bytes(Token token, bool opens_text = false) const;

  // Whether characters outside the vocabulary are spelled with SentencePiece's byte tokens.
  bool has_byte_fallback() const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace pd
