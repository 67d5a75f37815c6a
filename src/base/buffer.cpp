#include "base/buffer.h"

#include <sys/mman.h>

#include "base/error.h"
#include "base/system.h"
#include "base/types.h"

namespace pd {

Buffer::Buffer(std::size_t bytes) : size_(bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  if (bytes == 0) return;
  const std::size_t alignment = bytes < kHugePage ? 64 : kHugePage;
  data_.reset(static_cast<std::byte*>(std::aligned_alloc(alignment, round_up(bytes, alignment))));
  if (!data_) {
    fail("out of memory asking for {}; close other programs or use a smaller model",
         format_bytes(bytes));
  }
#ifdef MADV_HUGEPAGE
  // Huge pages are quicker both to fill and to read. A last, partial one would waste memory.
  if (bytes >= kHugePage) ::madvise(data(), bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace pd
