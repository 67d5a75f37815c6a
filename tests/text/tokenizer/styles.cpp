#include "styles.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "support/support.h"
#include "text/tokenizer/detokenizer.h"

namespace pd::test {
namespace {

Json read_fixture(const std::string& name) {
  return read_json_object(fixture("text/tokenizer/data/" + name + ".json"));
}

}  // namespace

std::vector<std::string> style_names() {
  const Json styles = read_fixture("styles");
  std::vector<std::string> names;
  for (const auto& item : styles.items()) {
    if (item.key() != "texts") names.push_back(item.key());
  }
  return names;
}

std::vector<Answer> style_answers(const std::string& style) {
  const Json styles = read_fixture("styles");
  std::vector<Answer> answers;
  for (const Json& text : styles.at("texts")) {
    const std::size_t index = answers.size();
    answers.push_back({text.get<std::string>(),
                       styles.at(style).at("ids").at(index).get<std::vector<Token>>(),
                       styles.at(style).at("decoded").at(index).get<std::string>()});
  }
  return answers;
}

std::string style_document(const std::string& style, std::string_view patch) {
  const Json entry = read_fixture("styles").at(style);
  Json document = read_fixture(entry.at("base").get<std::string>());
  document.merge_patch(entry.at("changes"));
  document.merge_patch(parse_json(patch, "the patch"));
  return document.dump();
}

Tokenizer load_document(std::string_view document) {
  const TempDir folder;
  folder.write("tokenizer.json", document);
  return Tokenizer::load(folder.path());
}

Tokenizer load_style(const std::string& style, std::string_view patch) {
  return load_document(style_document(style, patch));
}

std::string decode(const Tokenizer& tokenizer, const std::vector<Token>& ids, bool continues_text) {
  Detokenizer detokenizer(tokenizer, continues_text);
  std::string text;
  for (const Token id : ids) text += detokenizer.push(id);
  return text + detokenizer.finish();
}

}  // namespace pd::test
