#pragma once

#include "model/hub/hub.h"

namespace pd {

// Has find_model refuse a model whose tokenizer we cannot read. One that has none passes, as it
// still takes token ids.
TextCheck tokenizer_check();

}  // namespace pd
