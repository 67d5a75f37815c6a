#pragma once

#include <memory>
#include <string>

#include "conversation/responder.h"

namespace pd::server {

// A model under the name that clients know it by. Any thread may use it.
struct ServedModel {
  // Throws Error for a missing tokenizer or an unreadable template.
  ServedModel(std::string served_name, std::unique_ptr<Responder> loaded)
      : name(std::move(served_name)), responder(std::move(loaded)) {
    tokenizer();
    responder->prompter().has_chat_template();
  }

  std::string name;
  std::unique_ptr<Responder> responder;

  Engine& engine() const { return responder->engine(); }
  const Tokenizer& tokenizer() const { return responder->prompter().tokenizer(); }
};

// Keeps a model loaded.
using ModelLease = std::shared_ptr<const ServedModel>;

}  // namespace pd::server
