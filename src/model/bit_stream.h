#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// Codes of 1 to 8 bits, one after another and lowest bit first, as MLX packs them. Their count is a
// multiple of 8, and the stream may lie at any address.
namespace pd {

void unpack_codes(const std::byte* stream, int bits, std::span<std::uint8_t> codes);
void pack_codes(std::span<const std::uint8_t> codes, int bits, std::byte* stream);

}  // namespace pd
