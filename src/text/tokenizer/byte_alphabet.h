#pragma once

#include <optional>
#include <string>
#include <string_view>

// The two ways in which a vocabulary spells raw bytes as text.
namespace pd::bpe {

// GPT-2's alphabet gives each byte a visible character: a space is "Ġ".
std::string to_byte_alphabet(std::string_view bytes);

// Nothing if `spelling`, which is valid UTF-8, has a character from outside the alphabet.
std::optional<std::string> from_byte_alphabet(std::string_view spelling);

// SentencePiece has a token for each byte: a space is "<0x20>".
std::string to_byte_token(unsigned char byte);
std::optional<char> from_byte_token(std::string_view spelling);

}  // namespace pd::bpe
