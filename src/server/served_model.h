#pragma once

#include <memory>
#include <string>

#include "conversation/responder.h"

namespace pd::server {

// A model under the name that clients know it by. Any thread may use it.
struct ServedModel {
  std::string name;
  std::unique_ptr<Responder> responder;  // of a model that has a tokenizer

  Engine& engine() const { return responder->engine(); }
  const Tokenizer& tokenizer() const { return responder->prompter().tokenizer(); }
};

}  // namespace pd::server
