#include "model/turn_ends.h"

#include <array>
#include <span>
#include <string_view>

namespace pd {
namespace {

// A marker, and another that the vocabulary must have for it to count.
struct MarkerRule {
  std::string_view marker;
  std::string_view beside;
};

constexpr std::array kTurnEnds = {
    MarkerRule{"<end_of_turn>"},                // Gemma 3
    MarkerRule{"<turn|>"},                      // Gemma 4
    MarkerRule{"<|tool_response>"},             // Gemma 4, after its calls
    MarkerRule{"<|end|>"},                      // Phi
    MarkerRule{"<|return|>"},                   // gpt-oss
    MarkerRule{"<|call|>"},                     // gpt-oss, after a call
    MarkerRule{"<|eot|>"},                      // Muse
    MarkerRule{"<|observation|>", "<|user|>"},  // GLM ends by opening the next turn.
    MarkerRule{"<|user|>", "<|observation|>"},
};

constexpr std::array kReasoningEnds = {
    MarkerRule{"<|end|>", "<|return|>"},  // gpt-oss
    MarkerRule{"<|eom|>", "<|eot|>"},     // Muse
};

std::vector<Token> markers_by(std::span<const MarkerRule> rules, const Markers& markers) {
  std::vector<Token> tokens;
  for (const auto& [marker, beside] : rules) {
    const auto found = markers.find(marker);
    if (found != markers.end() && (beside.empty() || markers.contains(beside))) {
      tokens.push_back(found->second);
    }
  }
  return tokens;
}

}  // namespace

std::vector<Token> turn_ends(const Markers& markers) {
  std::vector<Token> tokens = markers_by(kTurnEnds, markers);
  for (const Token token : reasoning_ends(markers)) std::erase(tokens, token);
  return tokens;
}

std::vector<Token> reasoning_ends(const Markers& markers) {
  return markers_by(kReasoningEnds, markers);
}

}  // namespace pd
