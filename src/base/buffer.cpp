#include "base/buffer.h"

#include "base/error.h"
#include "base/system.h"
#include "base/types.h"

namespace pd {

Buffer::Buffer(std::size_t bytes) : size_(bytes) {
  constexpr std::size_t kAlignment = 64;
  if (bytes == 0) return;
  data_.reset(static_cast<std::byte*>(std::aligned_alloc(kAlignment, round_up(bytes, kAlignment))));
  if (!data_) {
    fail("out of memory asking for {}; close other programs or use a smaller model",
         format_bytes(bytes));
  }
}

}  // namespace pd
