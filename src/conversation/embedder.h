#pragma once

#include <functional>
#include <string>
#include <vector>

#include "conversation/responder.h"

namespace pd {

// Turns texts into vectors, with a responder whose model names a pooling. Any thread may use it,
// and its functions throw Error.
class Embedder {
 public:
  explicit Embedder(Responder& responder);  // which must outlive it

  int dimensions() const;  // of a whole vector

  // With the model's default prompt and special tokens.
  std::vector<Token> tokens(const std::string& text) const;
  // Throws PromptTooLong rather than leave the end of a text out.
  void check_length(std::size_t tokens) const;

  // Gives `take` each text's vector, in order. `watch` is called while it waits, and may throw to
  // end the work.
  using Take = std::function<void(const std::vector<float>&, const Answer&)>;
  void embed(const std::vector<std::vector<Token>>& texts, int dimensions, const Take& take,
             const std::function<void()>& watch) const;

 private:
  Responder& responder_;
  const Pooling& pooling_;
};

}  // namespace pd
