#include "scheduler/saved/piece.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>

#include "base/error.h"

namespace pd::saved {
namespace {

static_assert(std::endian::native == std::endian::little);

// A type's number in a file is its place here.
constexpr std::array kStoredTypes = {DType::kF32, DType::kF16, DType::kBF16};

struct RecordHead {
  std::uint64_t type = 0;
  std::uint64_t checksum = 0;
};

template <class T>
void append_bytes(std::string& out, std::span<const T> values) {
  out.append(reinterpret_cast<const char*>(values.data()), values.size_bytes());
}

std::string header_before_tokens(const std::string& key, Range tokens) {
  std::string header = "PDPROMPT";
  append_bytes<std::uint32_t>(
      header,
      std::array{kFormatVersion, static_cast<std::uint32_t>(tokens.begin),
                 static_cast<std::uint32_t>(tokens.end), static_cast<std::uint32_t>(key.size())});
  return header + key;
}

std::uint64_t last_word(const std::string& header) {
  std::uint64_t word = 0;
  std::memcpy(&word, header.data() + header.size() - sizeof word, sizeof word);
  return word;
}

// The header's checksum is in the seed, so numbers are sound only in their own place and file.
std::uint64_t checksum_of(const KvSlab& slab, std::uint64_t header_checksum) {
  const std::array<std::uint64_t, 3> place = {
      header_checksum, static_cast<std::uint64_t>(slab.layer),
      XXH3_64bits(name_of(slab.type).data(), name_of(slab.type).size())};
  return XXH3_64bits_withSeed(slab.data.get(), slab.bytes(),
                              XXH3_64bits(place.data(), sizeof place));
}

// At most one for each layer.
std::vector<KvSlab> stored_outlines(const Retention& retention, Range tokens) {
  std::vector<KvSlab> all;
  for (int layer = 0; layer < std::ssize(retention.layers()); ++layer) {
    for (KvSlab& slab : retention.outline(layer, tokens)) {
      if (!slab.is_blank()) all.push_back(std::move(slab));
    }
  }
  return all;
}

int opening_end(Range piece) { return piece.begin + std::min(piece.size(), kLeastTokens); }

}  // namespace

std::optional<PieceName> PieceName::parse(const std::string& stem) {
  PieceName name;
  const char* at = stem.data();
  const char* end = at + stem.size();
  const auto take = [&](auto& number, int base) {
    at = std::from_chars(at, end, number, base).ptr;
    at += at < end;
  };
  take(name.tokens.begin, 10);
  take(name.tokens.end, 10);
  take(name.opening, 16);
  take(name.whole, 16);
  if (name.tokens.begin < 0 || name.tokens.empty() || name.stem() != stem) return std::nullopt;
  return name;
}

std::string PieceName::stem() const {
  return fmt::format("{:08}-{:08}-{:016x}-{:016x}", tokens.begin, tokens.end, opening, whole);
}

KeyedPrompt::KeyedPrompt(const std::string& identity, const std::string& salt,
                         std::vector<Token> tokens)
    : key_(identity + '\0' + salt), tokens_(std::move(tokens)) {
  hashes_.reserve(tokens_.size() + 1);
  hashes_.push_back(XXH3_64bits_withSeed(key_.data(), key_.size(), kFormatVersion));
  for (const Token token : tokens_) {
    const std::array<std::uint64_t, 2> next = {hashes_.back(), static_cast<std::uint64_t>(token)};
    hashes_.push_back(XXH3_64bits(next.data(), sizeof next));
  }
}

PieceName KeyedPrompt::name_of(Range piece) const {
  return {piece, hashes_[opening_end(piece)], hashes_[piece.end]};
}

bool KeyedPrompt::has_opening_of(const PieceName& name) const {
  const int end = opening_end(name.tokens);
  return end < std::ssize(hashes_) && hashes_[end] == name.opening;
}

bool KeyedPrompt::has_all_of(const PieceName& name) const {
  return name.tokens.end < std::ssize(hashes_) && hashes_[name.tokens.end] == name.whole;
}

PieceWriter::PieceWriter(Folder& folder, const Retention& retention, const KeyedPrompt& prompt,
                         Range tokens)
    : file_(folder),
      stem_(prompt.name_of(tokens).stem()),
      header_(header_before_tokens(prompt.key(), tokens)),
      outlines_(stored_outlines(retention, tokens)) {
  append_bytes(header_, prompt.tokens().first(tokens.end));
  append_bytes<std::uint64_t>(
      header_, std::array<std::uint64_t, 1>{XXH3_64bits(header_.data(), header_.size())});
}

void PieceWriter::add(std::span<const KvSlab> slabs) {
  constexpr const char* kUnexpected = "cannot save a prompt: the device gave KV of another shape";
  if (slabs.empty() || written_ + slabs.size() > outlines_.size()) throw Error(kUnexpected);
  std::vector<std::span<const std::byte>> parts;
  if (written_ == 0) parts.push_back(std::as_bytes(std::span(header_)));
  std::vector<RecordHead> heads(slabs.size());
  for (std::size_t i = 0; i < slabs.size(); ++i) {
    const KvSlab& slab = slabs[i];
    const KvSlab& outline = outlines_[written_++];
    if (slab.layer != outline.layer || slab.tokens != outline.tokens ||
        slab.width != outline.width || slab.state_size != outline.state_size) {
      throw Error(kUnexpected);
    }
    heads[i].type = std::ranges::find(kStoredTypes, slab.type) - kStoredTypes.begin();
    heads[i].checksum = checksum_of(slab, last_word(header_));
    parts.push_back(std::as_bytes(std::span(&heads[i], 1)));
    parts.emplace_back(slab.data.get(), slab.bytes());
  }
  file_.append(parts);
}

std::optional<PieceReader> PieceReader::open(const Folder& folder, const Retention& retention,
                                             const std::string& key, const PieceName& name) {
  OpenFile file = folder.open(name.stem()).value_or(OpenFile());
  const std::string start = header_before_tokens(key, name.tokens);
  const std::size_t token_bytes = name.tokens.end * sizeof(Token);
  std::size_t offset = start.size() + token_bytes + sizeof(std::uint64_t);
  if (offset > file.size) return std::nullopt;
  std::string header(offset, '\0');
  if (!file.read(0, header.data(), offset) || !header.starts_with(start) ||
      last_word(header) != XXH3_64bits(header.data(), start.size() + token_bytes)) {
    return std::nullopt;
  }

  PieceReader reader;
  reader.seed_ = last_word(header);
  reader.tokens_.resize(name.tokens.end);
  std::memcpy(reader.tokens_.data(), header.data() + start.size(), token_bytes);
  for (KvSlab& outline : stored_outlines(retention, name.tokens)) {
    RecordHead head;
    if (!file.read(offset, &head, sizeof head) || head.type >= kStoredTypes.size())
      return std::nullopt;
    outline.type = kStoredTypes[head.type];
    reader.records_.push_back({outline, offset + sizeof head, head.checksum});
    offset += sizeof head + outline.bytes();
  }
  if (offset != file.size) return std::nullopt;
  reader.file_ = std::move(file);
  return reader;
}

std::optional<KvSlab> PieceReader::read(const KvSlab& wanted) const {
  const auto record = std::ranges::find(records_, wanted.layer,
                                        [](const Record& one) { return one.outline.layer; });
  if (record == records_.end()) return std::nullopt;
  const Range has = record->outline.tokens;
  if (wanted.tokens.begin < has.begin || wanted.tokens.end > has.end ||
      (wanted.state_size > 0 && wanted.tokens.end != has.end)) {
    return std::nullopt;
  }
  KvSlab slab = record->outline.allocated(record->outline.type);
  if (!file_.read(record->offset, slab.data.get(), slab.bytes()) ||
      checksum_of(slab, seed_) != record->checksum) {
    return std::nullopt;
  }
  if (slab.state_size > 0) slab.tokens = wanted.tokens;
  if (slab.tokens == wanted.tokens) return slab;

  KvSlab part = wanted.allocated(slab.type);
  const int first = part.tokens.begin;
  std::memcpy(part.key(first), slab.key(first), part.bytes() / 2);
  std::memcpy(part.value(first), slab.value(first), part.bytes() / 2);
  return part;
}

}  // namespace pd::saved
