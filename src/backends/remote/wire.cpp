#include "backends/remote/wire.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <vector>

#include "base/error.h"

namespace pd::remote {
namespace {

static_assert(std::endian::native == std::endian::little);

enum class Numbers : std::uint8_t { kNone, kF16, kBF16, kF32, kQ8 };

struct Header {
  std::array<char, 4> magic = {'P', 'D', 'K', 'V'};
  std::uint16_t version = kProtocol;
  FrameKind kind = FrameKind::kWait;
  Numbers numbers = Numbers::kNone;
  std::int32_t layer = 0;
  Range tokens;
  std::uint32_t payload_bytes = 0;
  std::uint64_t checksum = 0;
};
static_assert(sizeof(Header) == kFrameHeaderBytes);

constexpr std::size_t kUsualPayloadBytes = 256 << 10;
constexpr int kBlock = 32;  // numbers that share a scale

// Rounded numbers become f32, which adds no second rounding before the device's own.
DType type_of(Numbers numbers) {
  return numbers == Numbers::kF16    ? DType::kF16
         : numbers == Numbers::kBF16 ? DType::kBF16
                                     : DType::kF32;
}

std::size_t row_bytes(Numbers numbers, int width) {
  if (numbers == Numbers::kQ8) return width + 2 * ceil_div(width, kBlock);
  return width * size_of(type_of(numbers));
}

Header header_of(std::string_view frame) {
  Header header;
  std::memcpy(&header, frame.data(), sizeof header);
  return header;
}

bool has_slab(const Header& header) {
  return header.kind == FrameKind::kKv || header.kind == FrameKind::kState;
}

std::uint64_t checksum(std::string_view frame, std::uint64_t prompt) {
  const std::uint64_t of_header =
      XXH3_64bits_withSeed(frame.data(), offsetof(Header, checksum), prompt);
  frame.remove_prefix(sizeof(Header));
  return XXH3_64bits_withSeed(frame.data(), frame.size(), of_header);
}

// `frame` has its payload, and room for the header.
void seal(Header header, std::uint64_t prompt, std::string& frame) {
  header.payload_bytes = static_cast<std::uint32_t>(frame.size() - sizeof header);
  std::memcpy(frame.data(), &header, sizeof header);
  header.checksum = checksum(frame, prompt);
  std::memcpy(frame.data(), &header, sizeof header);
}

// A NaN or an infinity spoils its block's scale, and so still shows at the other end.
char* round_row(std::span<const float> row, char* out) {
  for (std::size_t first = 0; first < row.size(); first += kBlock) {
    const auto block = row.subspan(first, std::min<std::size_t>(kBlock, row.size() - first));
    float scale = 0;
    for (const float x : block)
      scale = std::isnan(x) ? INFINITY : std::max(scale, std::abs(x) / 127);
    convert(&scale, DType::kF32, out, DType::kF16, 1);
    convert(out, DType::kF16, &scale, DType::kF32, 1);
    out += 2;
    const bool usable = scale > 0 && std::isfinite(scale);
    for (const float x : block) {
      const float steps = usable ? std::clamp(x / scale, -127.0F, 127.0F) : 0;
      *out++ = static_cast<char>(static_cast<int>(steps + std::copysign(0.5F, steps)));
    }
  }
  return out;
}

const char* expand_row(const char* in, std::span<float> row) {
  for (std::size_t first = 0; first < row.size(); first += kBlock) {
    float scale = 0;
    convert(in, DType::kF16, &scale, DType::kF32, 1);
    in += 2;
    for (float& x : row.subspan(first, std::min<std::size_t>(kBlock, row.size() - first))) {
      x = scale * static_cast<std::int8_t>(*in++);
    }
  }
  return in;
}

char* encode_rows(const KvSlab& slab, const std::byte* rows, int count, bool q8, char* out) {
  if (!q8) {
    std::memcpy(out, rows, count * slab.row_bytes());
    return out + count * slab.row_bytes();
  }
  std::vector<float> row(slab.width);
  for (int i = 0; i < count; ++i) {
    convert(rows + i * slab.row_bytes(), slab.type, row.data(), DType::kF32, row.size());
    out = round_row(row, out);
  }
  return out;
}

}  // namespace

std::uint64_t prompt_hash(std::span<const Token> tokens) {
  return XXH3_64bits(tokens.data(), tokens.size_bytes());
}

std::string text_frame(FrameKind kind, std::string_view text, std::uint64_t prompt) {
  std::string frame = std::string(sizeof(Header), '\0').append(text);
  seal({.kind = kind}, prompt, frame);
  return frame;
}

bool write_kv_frames(const KvSlab& slab, Range tokens, bool q8, std::uint64_t prompt,
                     const std::function<bool(std::string_view)>& write) {
  if (tokens.empty()) return true;
  std::string frame(sizeof(Header), '\0');
  if (slab.width == 0) {
    Header header = {.kind = FrameKind::kKv, .layer = slab.layer, .tokens = tokens};
    if (slab.state_size > 0) {
      header.kind = FrameKind::kState;
      header.numbers = Numbers::kF32;
      frame.append(reinterpret_cast<const char*>(slab.data.get()), slab.bytes());
    }
    seal(header, prompt, frame);
    return write(frame);
  }

  const Numbers numbers = q8                          ? Numbers::kQ8
                          : slab.type == DType::kF16  ? Numbers::kF16
                          : slab.type == DType::kBF16 ? Numbers::kBF16
                                                      : Numbers::kF32;
  const std::size_t position_bytes = 2 * row_bytes(numbers, slab.width);
  const int most = static_cast<int>(ceil_div(kUsualPayloadBytes, position_bytes));
  for (int first = tokens.begin; first < tokens.end; first += most) {
    const Range part = {first, std::min(first + most, tokens.end)};
    frame.resize(sizeof(Header) + part.size() * position_bytes);
    char* values = encode_rows(slab, slab.key(first), part.size(), q8, &frame[sizeof(Header)]);
    encode_rows(slab, slab.value(first), part.size(), q8, values);
    seal({.kind = FrameKind::kKv, .numbers = numbers, .layer = slab.layer, .tokens = part}, prompt,
         frame);
    if (!write(frame)) return false;
  }
  return true;
}

void FrameReader::push(std::string_view bytes, const OnFrame& on_frame) {
  while (!bytes.empty()) {
    const std::size_t taken = std::min(bytes.size(), wanted_ - frame_.size());
    frame_ += bytes.substr(0, taken);
    bytes.remove_prefix(taken);
    if (frame_.size() == sizeof(Header)) wanted_ = sizeof(Header) + payload_size();
    if (frame_.size() < wanted_) continue;
    on_frame(decode());
    frame_.clear();
    wanted_ = sizeof(Header);
  }
}

// Checks all that can be checked before the payload is waited for.
std::size_t FrameReader::payload_size() const {
  const Header header = header_of(frame_);
  if (header.magic != Header().magic) fail("it sent something that is not a KV frame");
  if (header.version != kProtocol) {
    fail("it sent a frame of protocol version {}, and this is version {}; upgrade the older side",
         header.version, kProtocol);
  }
  bool sound = header.kind >= FrameKind::kStart && header.kind <= FrameKind::kEnd &&
               header.payload_bytes <= kMaxPayloadBytes;
  if (has_slab(header)) {
    if (header.layer < 0 || header.layer >= std::ssize(layers_)) {
      fail("it sent KV that was not asked for");
    }
    const auto [width, state_size, group, position_bytes] = layers_[header.layer];
    if (header.tokens.begin < 0 || header.tokens.empty()) {
      sound = false;
    } else if (header.kind == FrameKind::kState) {
      sound = header.numbers == Numbers::kF32 && state_size > 0 &&
              header.payload_bytes == state_size * sizeof(float);
    } else if (header.numbers == Numbers::kNone) {
      sound = header.payload_bytes == 0;
    } else {
      sound = sound && header.numbers <= Numbers::kQ8 && width > 0 &&
              header.payload_bytes == 2 * row_bytes(header.numbers, width) * header.tokens.size();
    }
  }
  if (!sound) fail("a frame's header is damaged");
  return header.payload_bytes;
}

Frame FrameReader::decode() const {
  const Header header = header_of(frame_);
  if (header.checksum != checksum(frame_, prompt_)) fail("a frame's checksum is wrong");
  const std::string_view payload = std::string_view(frame_).substr(sizeof header);
  if (!has_slab(header)) return {header.kind, std::string(payload), {}, frame_.size()};

  KvSlab slab = {header.layer, header.tokens};
  if (header.numbers == Numbers::kNone) return {header.kind, "", slab, frame_.size()};
  const auto [width, state_size, group, position_bytes] = layers_[header.layer];
  slab.width = width;
  slab.state_size = state_size;
  slab = slab.allocated(type_of(header.numbers));
  if (header.numbers == Numbers::kQ8) {
    const char* in = payload.data();
    auto* out = reinterpret_cast<float*>(slab.data.get());
    for (int row = 0; row < 2 * header.tokens.size(); ++row, out += width) {
      in = expand_row(in, {out, out + width});
    }
  } else {
    std::memcpy(slab.data.get(), payload.data(), payload.size());
  }
  return {header.kind, "", slab, frame_.size()};
}

}  // namespace pd::remote
