#pragma once

#include <memory>

#include "model/matrix.h"

namespace pd {

// `source` in symmetric_scheme(bits), for 4 or 8 bits; its width must be a multiple of 32.
// A row is rounded each time it is decoded, so only the devices ever hold a copy.
// What `source` points to must outlive the result.
std::unique_ptr<Quantised> make_quantiser(const Matrix& source, int bits);

}  // namespace pd
