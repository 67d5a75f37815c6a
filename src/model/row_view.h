#pragma once

#include <memory>
#include <vector>

#include "model/quantised.h"

namespace pd {

// Row i of the result is row first + i * step of `whole`, which must outlive it.
std::unique_ptr<Quantised> make_row_view(const Quantised& whole, int first, int step);
// Likewise, with row rows[i].
std::unique_ptr<Quantised> make_row_view(const Quantised& whole, std::vector<int> rows);

}  // namespace pd
