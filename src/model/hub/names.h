#pragma once

// Checks on names that become parts of paths and addresses, and the text helpers they need.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/utf8.h"

namespace pd::hub {

inline constexpr const char* kWeights = "model.safetensors";
inline constexpr const char* kIndex = "model.safetensors.index.json";

// "owner/name", by the hub's rules.
bool is_model_id(std::string_view name);

// A name that stays inside the folder it is put in, is not hidden, and prints on one line.
bool is_plain_name(std::string_view name);

// Lower-case hexadecimal digests. Commits and ordinary files have the first, LFS files the second.
bool is_sha1(std::string_view text);
bool is_sha256(std::string_view text);

std::string_view trim(std::string_view text);
std::optional<std::uint64_t> parse_count(std::string_view digits);

}  // namespace pd::hub
