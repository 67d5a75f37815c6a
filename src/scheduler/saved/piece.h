#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device/retention.h"
#include "scheduler/saved/folder.h"

// A piece is a file that takes every layer through a run of a prompt's positions, and lets it go on
// from their end. docs/saved-prompts.md gives the format.
namespace pd::saved {

inline constexpr std::uint32_t kFormatVersion = 1;
// Fewer tokens are worth neither a file nor a look at the disk.
inline constexpr int kLeastTokens = 32;

// It has enough to find a prompt's pieces from a listing. Their headers have the last word.
struct PieceName {
  Range tokens;
  std::uint64_t opening = 0;  // a hash of all up to kLeastTokens into the piece
  std::uint64_t whole = 0;    // and of all up to its end

  static std::optional<PieceName> parse(const std::string& stem);
  std::string stem() const;  // greater for a piece that begins later
};

// A prompt, with all else that its KV depends on.
class KeyedPrompt {
 public:
  KeyedPrompt(const std::string& identity, const std::string& salt, std::vector<Token> tokens);

  const std::string& key() const { return key_; }
  std::span<const Token> tokens() const { return tokens_; }
  PieceName name_of(Range piece) const;
  bool has_opening_of(const PieceName& name) const;
  bool has_all_of(const PieceName& name) const;

 private:
  std::string key_;
  std::vector<Token> tokens_;
  std::vector<std::uint64_t> hashes_;  // of the key and so many tokens
};

// Throws Error, as Folder does.
class PieceWriter {
 public:
  PieceWriter(Folder& folder, const Retention& retention, const KeyedPrompt& prompt, Range tokens);

  // The next of the slabs that Runner::export_kv gives, less the blank ones.
  void add(std::span<const KvSlab> slabs);
  bool is_whole() const { return written_ == outlines_.size(); }
  void finish() { file_.finish(stem_); }

 private:
  Folder::Writer file_;
  std::string stem_;
  std::string header_;
  std::vector<KvSlab> outlines_;
  std::size_t written_ = 0;
};

// Sizes and shapes come from the model and the name, and never from what a file holds.
class PieceReader {
 public:
  // Nothing unless the file is there, with a sound header for this name and this key.
  static std::optional<PieceReader> open(const Folder& folder, const Retention& retention,
                                         const std::string& key, const PieceName& name);

  std::span<const Token> tokens() const { return tokens_; }  // from the start of the prompt
  // Fills in an outline, which must be of a state or of rows that the piece has. Nothing if the
  // file is damaged there.
  std::optional<KvSlab> read(const KvSlab& wanted) const;

 private:
  struct Record {
    KvSlab outline;
    std::size_t offset = 0;  // of its numbers
    std::uint64_t checksum = 0;
  };

  OpenFile file_;
  std::vector<Token> tokens_;
  std::uint64_t seed_ = 0;
  std::vector<Record> records_;
};

}  // namespace pd::saved
