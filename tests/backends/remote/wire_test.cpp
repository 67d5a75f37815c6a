#include "backends/remote/wire.h"

#include <cmath>
#include <cstring>

#include "base/random.h"
#include "support/mutator.h"
#include "support/support.h"

namespace pd::remote {
namespace {

constexpr int kWidth = 40;  // a block and a quarter
constexpr std::uint64_t kPrompt = 7;

std::vector<float> numbers_of(const KvSlab& slab) {
  std::vector<float> all(slab.bytes() / size_of(slab.type));
  convert(slab.data.get(), slab.type, all.data(), DType::kF32, all.size());
  return all;
}

KvSlab random_slab(Range tokens, DType type) {
  const KvSlab slab = KvSlab::allocate(2, tokens, type, kWidth);
  std::vector<float> all = std::vector<float>(slab.bytes() / size_of(type));
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = 4 * random_unit(1, i) - 2;
  convert(all.data(), DType::kF32, slab.data.get(), type, all.size());
  return slab;
}

std::string encode(const KvSlab& slab, Range tokens, bool q8) {
  std::string bytes;
  write_kv_frames(slab, tokens, q8, kPrompt, [&](std::string_view frame) {
    bytes += frame;
    return true;
  });
  return bytes;
}

std::vector<Frame> decode(std::string_view bytes, std::size_t piece = SIZE_MAX,
                          std::uint64_t prompt = kPrompt) {
  FrameReader reader({{}, {.state_size = 3}, {kWidth}}, prompt);
  std::vector<Frame> frames;
  for (; !bytes.empty(); bytes.remove_prefix(std::min(piece, bytes.size()))) {
    reader.push(bytes.substr(0, piece), [&](Frame frame) { frames.push_back(std::move(frame)); });
  }
  return frames;
}

KvSlab state_slab() {
  const KvSlab slab = KvSlab{.layer = 1, .tokens = {0, 3}, .state_size = 3}.allocated(DType::kF32);
  std::ranges::copy(std::array{1e-20F, 0.1F, 1e20F}, slab.state());
  return slab;
}

std::string small_stream() {
  return text_frame(FrameKind::kStart, "{}", kPrompt) +
         encode(random_slab({0, 2}, DType::kF16), {0, 2}, false) +
         encode(random_slab({2, 3}, DType::kF32), {2, 3}, true) +
         encode(state_slab(), {1, 3}, true) + text_frame(FrameKind::kEnd, "", kPrompt);
}

TEST(Wire, KvArrivesExactlyWhereverTheStreamIsCut) {
  for (const DType type : {DType::kF16, DType::kBF16, DType::kF32}) {
    const KvSlab sent = random_slab({5, 2005}, type);
    const std::string bytes = encode(sent, {9, 2005}, false);
    for (const std::size_t piece : {7, 32, 100000}) {
      int next = 9;
      for (const Frame& frame : decode(bytes, piece)) {
        const KvSlab& got = frame.slab;
        ASSERT_EQ(std::tuple(got.layer, got.tokens.begin, got.type), std::tuple(2, next, type));
        EXPECT_EQ(std::memcmp(got.key(next), sent.key(next), got.bytes() / 2), 0);
        EXPECT_EQ(std::memcmp(got.value(next), sent.value(next), got.bytes() / 2), 0);
        next = got.tokens.end;
      }
      EXPECT_EQ(next, 2005);
    }
  }
}

TEST(Wire, EightBitsAreWithinHalfAStepAndKeepANan) {
  const KvSlab sent = random_slab({0, 10}, DType::kF32);
  const std::string bytes = encode(sent, sent.tokens, true);
  EXPECT_EQ(bytes.size(), kFrameHeaderBytes + 20 * (kWidth + 4));
  EXPECT_THAT(numbers_of(decode(bytes).at(0).slab),
              testing::Pointwise(testing::FloatNear(1.001F / 127), numbers_of(sent)));
  for (const float bad : {NAN, INFINITY}) {
    std::memcpy(sent.data.get(), &bad, sizeof bad);
    EXPECT_TRUE(std::isnan(numbers_of(decode(encode(sent, sent.tokens, true)).at(0).slab)[0]));
  }
}

// A changed length may instead leave the reader waiting.
TEST(Wire, NoChangedBitGetsThrough) {
  const std::string sound = small_stream();
  ASSERT_EQ(decode(sound).size(), 5);
  for (std::size_t bit = 0; bit < 8 * sound.size(); ++bit) {
    std::string bytes = sound;
    bytes[bit / 8] = static_cast<char>(bytes[bit / 8] ^ 1 << bit % 8);
    test::Mutator().attempt(bytes, [&] { EXPECT_LT(decode(bytes).size(), 5) << bit; });
  }
}

TEST(Wire, AnotherPromptOrVersionIsRefused) {
  std::string bytes = small_stream();
  EXPECT_THAT(test::error_of([&] { decode(bytes, 1, kPrompt + 1); }),
              testing::HasSubstr("checksum"));
  bytes[4] = 2;
  EXPECT_THAT(test::error_of([&] { decode(bytes); }), testing::HasSubstr("version 2,"));
}

TEST(Wire, ALayerWithoutKvTakesOneEmptyFrame) {
  for (const bool q8 : {false, true}) {
    const std::string bytes = encode(KvSlab{0, {3, 900}}, {5, 900}, q8);
    EXPECT_EQ(bytes.size(), kFrameHeaderBytes);
    const KvSlab slab = decode(bytes).at(0).slab;
    EXPECT_EQ(slab.tokens, (Range{5, 900}));
    EXPECT_EQ(slab.width, 0);
  }
  EXPECT_THAT(test::error_of([] {
                decode(encode(KvSlab::allocate(0, {0, 1}, DType::kF16, 8), {0, 1}, false));
              }),
              testing::HasSubstr("damaged"));
  EXPECT_THAT(test::error_of([] { decode(encode(KvSlab{3, {0, 1}}, {0, 1}, false)); }),
              testing::HasSubstr("not asked for"));
}

TEST(Wire, AStateIsNeverRounded) {
  const KvSlab slab = decode(encode(state_slab(), {1, 3}, true)).at(0).slab;
  EXPECT_EQ(slab.tokens, (Range{1, 3}));
  EXPECT_EQ(numbers_of(slab), numbers_of(state_slab()));
}

TEST(Wire, Fuzz) {
  test::Mutator mutator;
  const std::string sound = small_stream();
  for (int i = 0; i < 5000; ++i) {
    const std::string bytes = mutator.splice(mutator.bytes(sound), sound);
    mutator.attempt(bytes, [&] { decode(bytes, 1 + mutator.below(200)); });
  }
  EXPECT_GT(mutator.refused(), 2500);
}

}  // namespace
}  // namespace pd::remote
