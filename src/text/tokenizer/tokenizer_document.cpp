#include "text/tokenizer/tokenizer_document.h"

#include <nlohmann/json.hpp>

#include "base/files.h"
#include "text/tokenizer/refusals.h"

namespace pd::bpe {
namespace {

// Takes the events of nlohmann's streaming parser.
class DocumentBuilder {
 public:
  DocumentBuilder(Json& root, TokenizerDescription& description)
      : root_(root), description_(description) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool binary(const Json::binary_t&) { return false; }
  bool parse_error(std::size_t, const std::string&, const Json::exception&) { return false; }

  bool number_unsigned(std::uint64_t value) {
    if (place_ != Place::kVocabulary) return add(value);
    if (value >= TokenizerDescription::kMaxTokens) refuse_entry();
    auto& vocabulary = description_.vocabulary;
    if (value >= vocabulary.size()) vocabulary.resize(value + 1);
    if (!vocabulary[value].empty()) malformed(fmt::format("two tokens have the id {}", value));
    vocabulary[value] = key_;
    return true;
  }

  bool string(const std::string& value) {
    if (place_ == Place::kMerges) {
      if (value.starts_with("#version")) return true;  // the heading of a merges.txt
      const std::size_t space = value.find(' ');
      if (space == value.npos || space != value.rfind(' ')) refuse_entry();
      description_.merges.emplace_back(value.substr(0, space), value.substr(space + 1));
    } else if (place_ == Place::kPair) {
      if (pair_.size() == 2) refuse_entry();
      pair_.push_back(value);
    } else {
      add(value);
    }
    return true;
  }

  bool key(const std::string& name) {
    key_ = name;
    return true;
  }

  bool start_object(std::size_t) {
    const bool is_vocabulary = in_model() && key_ == "vocab";
    open(Json::object());
    if (is_vocabulary) place_ = Place::kVocabulary;
    return true;
  }

  bool start_array(std::size_t) {
    if (place_ == Place::kMerges) {
      place_ = Place::kPair;
      pair_.clear();
      return true;
    }
    const bool is_merges = in_model() && key_ == "merges";
    open(Json::array());
    if (is_merges) place_ = Place::kMerges;
    return true;
  }

  bool end_object() {
    place_ = Place::kElsewhere;
    open_.pop_back();
    return true;
  }

  bool end_array() {
    if (place_ != Place::kPair) return end_object();
    if (pair_.size() != 2) refuse_entry();
    description_.merges.emplace_back(std::move(pair_[0]), std::move(pair_[1]));
    place_ = Place::kMerges;
    return true;
  }

 private:
  enum class Place { kElsewhere, kVocabulary, kMerges, kPair };

  bool in_model() const {
    if (open_.size() != 2 || !open_.back()->is_object()) return false;
    const auto model = root_.find("model");
    return model != root_.end() && &*model == open_.back();
  }

  [[noreturn]] void refuse_entry() const {
    if (place_ == Place::kVocabulary) {
      malformed(fmt::format("the id of {} is not a whole number from 0 to {}", excerpt(key_),
                            TokenizerDescription::kMaxTokens - 1));
    }
    malformed(fmt::format("merge {} is not a pair of tokens", description_.merges.size() + 1));
  }

  // Where the next value goes.
  Json& slot() {
    if (place_ != Place::kElsewhere) refuse_entry();
    if (open_.empty()) return root_;
    Json& parent = *open_.back();
    return parent.is_array() ? parent.emplace_back() : parent[key_];
  }

  bool add(Json value) {
    slot() = std::move(value);
    return true;
  }

  void open(Json empty) {
    if (open_.size() == kMaxJsonDepth) {
      malformed(fmt::format("it nests deeper than the limit of {} levels", kMaxJsonDepth));
    }
    open_.push_back(&(slot() = std::move(empty)));
  }

  Json& root_;
  TokenizerDescription& description_;
  std::vector<Json*> open_;
  std::string key_;
  std::vector<std::string> pair_;
  Place place_ = Place::kElsewhere;
};

}  // namespace

Json read_tokenizer_document(const std::filesystem::path& path, TokenizerDescription& description) {
  const std::string text = decode_text(read_file(path), path.string());
  refuse_lfs_pointer(text, path);
  Json root;
  DocumentBuilder builder(root, description);
  try {
    if (Json::sax_parse(text, &builder)) return root;
  } catch (const Error& error) {
    // A file cut inside a number seems to hold a wrong id, so a syntax error comes first.
    root = parse_json(text, path.string());
    fail("{}: {}", path.string(), error.what());
  }
  return parse_json(text, path.string());  // Throws, with the usual words for the syntax error.
}

}  // namespace pd::bpe
