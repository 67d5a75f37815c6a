#pragma once

#include "model/config.h"
#include "model/config_fields.h"

namespace pd {

// The part of a config.json that describes the text model: its text_config, or else all of it.
Fields text_fields(const Fields& file);

// Fills in what the model is and where its tensors are, by its family's table.
// Throws Error, naming the key, for a family or a feature that ModelSpec cannot express.
void read_architecture(const Fields& file, Config& config);

}  // namespace pd
