// Replays the lines of expert_routes.py, from standard input, through the cache of experts. Each
// answer starts with empty slots. A fixed set of experts would serve about its share of the
// choices.

#include <fmt/format.h>

#include <iostream>
#include <nlohmann/json.hpp>

#include "device/expert_cache.h"

int main() try {
  std::vector<nlohmann::json> answers;
  for (std::string line; std::getline(std::cin, line);)
    answers.push_back(nlohmann::json::parse(line));
  fmt::print("| Experts that fit | Choices that the card serves | Copies for each choice |\n");
  fmt::print("|---:|---:|---:|\n");
  for (const int parts : {8, 4, 2}) {
    double choices = 0;
    double hits = 0;
    double copies = 0;
    for (const nlohmann::json& answer : answers) {
      const int experts = answer.at("experts");
      const std::vector<std::vector<std::vector<int>>> tokens = answer.at("answer");
      for (std::size_t layer = 0; layer < tokens.at(0).size(); ++layer) {
        pd::ExpertCache cache(experts, experts / parts, static_cast<int>(tokens[0][layer].size()));
        for (const auto& token : tokens) {
          copies += static_cast<double>(cache.advance().size());
          for (const int expert : token[layer]) {
            ++choices;
            hits += cache.slots()[expert] != pd::ExpertCache::kNowhere;
          }
          cache.note(token[layer], 1);
        }
      }
    }
    fmt::print("| {:.1f}% | {:.1f}% | {:.3f} |\n", 100.0 / parts, 100 * hits / choices,
               copies / choices);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
