#pragma once

#include <array>
#include <string_view>

namespace pd {

// How a model writes a call.
enum class ToolStyle {
  kNone,
  kQwen,     // <tool_call>{"name": ..., "arguments": ...}</tool_call>, once for each call
  kLlama3,   // {"name": ..., "parameters": ...} as the whole reply, perhaps after <|python_tag|>
  kMistral,  // [TOOL_CALLS][{"name": ..., "arguments": ...}, ...]
};

inline constexpr std::string_view kThinkOpen = "<think>";
inline constexpr std::string_view kThinkClose = "</think>";
inline constexpr std::string_view kQwenCallOpen = "<tool_call>";
inline constexpr std::string_view kQwenCallClose = "</tool_call>";
inline constexpr std::string_view kLlama3CallOpen = "<|python_tag|>";
inline constexpr std::string_view kMistralCallOpen = "[TOOL_CALLS]";

// A marker's first byte occurs nowhere else in it, so a search for one never has to back up.
inline constexpr std::array kMarkers = {kThinkOpen,     kThinkClose,     kQwenCallOpen,
                                        kQwenCallClose, kLlama3CallOpen, kMistralCallOpen};

}  // namespace pd
