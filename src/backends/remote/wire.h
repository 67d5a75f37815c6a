#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "device/retention.h"

// The frames in which KV crosses a network; docs/internals/kv-protocol.md gives the bytes.
namespace pd::remote {

inline constexpr int kProtocol = 3;
inline constexpr std::size_t kFrameHeaderBytes = 32;
inline constexpr std::size_t kMaxPayloadBytes = 8 << 20;  // but for a state

enum class FrameKind : std::uint8_t { kStart = 1, kKv, kWait, kError, kEnd, kState };

// Checksums start from this, so that KV for one prompt cannot pass for another's.
std::uint64_t prompt_hash(std::span<const Token> tokens);

// Any kind but kKv and kState.
std::string text_frame(FrameKind kind, std::string_view text, std::uint64_t prompt);

// Gives `write` the frames for `tokens`, a part of the slab's, in pieces that stay in the cache.
// A state goes whole, so `tokens` must then end with the slab's.
// With `q8` KV is rounded to 8 bits. Stops, and returns false, as soon as `write` does.
bool write_kv_frames(const KvSlab& slab, Range tokens, bool q8, std::uint64_t prompt,
                     const std::function<bool(std::string_view)>& write);

struct Frame {
  FrameKind kind = FrameKind::kWait;
  std::string text;
  KvSlab slab;  // with kKv and kState; its tokens are as claimed, for the caller to check
  std::size_t wire_bytes = 0;
};

// Cuts a stream into frames, wherever its pieces end.
class FrameReader {
 public:
  using OnFrame = std::function<void(Frame)>;

  // `layers` give the shapes.
  FrameReader(std::vector<Retention::Layer> layers, std::uint64_t prompt)
      : layers_(std::move(layers)), prompt_(prompt) {}

  // Throws Error at the first frame that is damaged or of another version, and must not be called
  // again. A frame is passed on only when it is whole and its checksum is right.
  void push(std::string_view bytes, const OnFrame& on_frame);

 private:
  std::size_t payload_size() const;
  Frame decode() const;

  std::vector<Retention::Layer> layers_;
  std::uint64_t prompt_;
  std::string frame_;  // so far
  std::size_t wanted_ = kFrameHeaderBytes;
};

}  // namespace pd::remote
