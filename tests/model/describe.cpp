// Writes the spec that a folder's config or a GGUF file gives to standard output, as JSON.

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "model/config.h"
#include "model/spec_identity.h"

int main(int argc, char** argv) try {
  if (argc != 3) pd::fail("usage: describe_config MODEL CONTEXT");
  pd::Config config = pd::read_config(argv[1]);
  config.fit_context(std::stoi(argv[2]));
  pd::Json spec = pd::spec_identity(config.spec);
  spec["context"] = config.spec.context;
  spec["logit_scale"] = config.logit_scale;
  spec["layer_parameters"] = config.spec.layer_parameters();
  fmt::print("{}\n", spec.dump());
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
