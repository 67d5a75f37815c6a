#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace pd {

using Json = nlohmann::json;
// Keeps the keys' order, as Python does. Looking a key up is linear, so not for large objects.
using OrderedJson = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 128;

// Both throw Error, naming `source`, for bad syntax or nesting beyond kMaxJsonDepth.
Json parse_json(std::string_view text, std::string_view source);
OrderedJson parse_ordered_json(std::string_view text, std::string_view source);

// Reads a file that holds one JSON object, however it was saved (see decode_text).
Json read_json_object(const std::filesystem::path& path);

}  // namespace pd
