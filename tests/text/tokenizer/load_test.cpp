#include "styles.h"
#include "support/mutator.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string load_error(const TempDir& folder) {
  return error_of([&] { Tokenizer::load(folder.path()); });
}

TEST(TokenizerLoad, TakesBothSpellingsOfMerges) {
  for (const std::string merges :
       {R"(["t h"])", R"([["t", "h"]])", R"(["#version: 0.2", "t h"])"}) {
    const Tokenizer tokenizer = load_document(R"({"model": {"type": "BPE", "merges": )" + merges +
                                              R"(, "vocab": {"th": 2, "t": 0, "h": 1}}})");
    EXPECT_THAT(tokenizer.encode("tht", true), ElementsAre(2, 0)) << merges;
  }
}

TEST(TokenizerLoad, TakesAByteOrderMarkAndCrlf) {
  EXPECT_EQ(load_document("\xEF\xBB\xBF" + style_document("gpt2") + "\r\n").size(),
            load_style("gpt2").size());
}

TEST(TokenizerLoad, TakesTheOldSpellingOfMetaspace) {
  const Tokenizer old = load_style("metaspace_first", R"({"pre_tokenizer":
      {"prepend_scheme": null, "split": null, "add_prefix_space": true}})");
  for (const Answer& answer : style_answers("metaspace_always_split")) {
    EXPECT_EQ(old.encode(answer.text, true), answer.ids);
  }
}

TEST(TokenizerLoad, FindsEosInTheConfigFirst) {
  const TempDir folder;
  folder.write("tokenizer.json", style_document("llama2"));
  EXPECT_EQ(Tokenizer::load(folder.path()).eos(), std::nullopt);
  folder.write("special_tokens_map.json", R"({"eos_token": {"content": "</s>"}})");
  folder.write("tokenizer_config.json", R"({"eos_token": null})");
  EXPECT_EQ(Tokenizer::load(folder.path()).eos(), 2);
  folder.write("tokenizer_config.json", R"({"eos_token": "<0x00>"})");
  EXPECT_EQ(Tokenizer::load(folder.path()).eos(), 3);
}

TEST(TokenizerLoad, TheConfigAddsTokensButChangesNoStep) {
  const TempDir folder;
  folder.write("tokenizer.json", style_document("llama2"));
  folder.write("tokenizer_config.json", R"({"add_bos_token": false, "legacy": false,
      "eos_token": "<end>", "added_tokens_decoder": {"900": {"content": "<end>", "special": true}}})");
  const Tokenizer tokenizer = Tokenizer::load(folder.path());
  EXPECT_EQ(tokenizer.size(), 901);
  EXPECT_EQ(tokenizer.eos(), 900);
  EXPECT_THAT(tokenizer.encode("<end>", true), ElementsAre(1, 900));
  EXPECT_EQ(tokenizer.encode("yes</s>no", true), load_style("llama2").encode("yes</s>no", true));
}

TEST(TokenizerLoad, SaysWhatAFolderLacks) {
  const TempDir folder;
  EXPECT_THAT(load_error(folder), HasSubstr("has no tokenizer.json"));
  folder.write("tokenizer.model", "\n\x0e");
  EXPECT_THAT(load_error(folder),
              AllOf(HasSubstr("tokenizer.model"), HasSubstr("save_pretrained")));
  folder.write("tokenizer.json", "version https://git-lfs.github.com/spec/v1\nsize 1\n");
  EXPECT_THAT(load_error(folder), HasSubstr("git lfs pull"));
  folder.write("tokenizer.json", style_document("gpt2").substr(0, 3000));
  EXPECT_THAT(load_error(folder), HasSubstr("tokenizer.json is not valid"));
  folder.write("tokenizer.json", std::string(100'000, '['));
  EXPECT_THAT(load_error(folder), HasSubstr("nests deeper"));
  folder.write("tokenizer.json", "[]");
  EXPECT_THAT(load_error(folder), HasSubstr("\"model\" is missing"));
  folder.write("tokenizer.json", style_document("gpt2"));
  folder.write("tokenizer_config.json", R"({"eos_token": 2})");
  EXPECT_THAT(load_error(folder), HasSubstr("tokenizer_config.json: \"eos_token\""));
}

TEST(TokenizerLoad, NamesWhatIsUnsupportedOrWrong) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})", "Unigram"},
      {R"({"model": {"dropout": 0.1}})", "dropout"},
      {R"({"model": {"end_of_word_suffix": "</w>"}})", "end_of_word_suffix"},
      {R"({"normalizer": {"type": "NFKC"}})", "NFKC"},
      {R"({"normalizer": {"type": "Replace", "pattern": {"Regex": " +"}}})", "Replace"},
      {R"({"normalizer": {"type": "Replace", "pattern": {"String": ""}, "content": ""}})", "empty"},
      {R"({"pre_tokenizer": {"type": "Two\nLines"}})", "Two\\nLines"},
      {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": ""}})", "one character"},
      {R"({"pre_tokenizer": {"type": "Split", "pattern": {"Regex": "a"}, "behavior": "X"}})", "X"},
      {R"({"post_processor": {"type": "RobertaProcessing"}})", "RobertaProcessing"},
      {R"({"post_processor": {"special_tokens": {"<s>": {"ids": [9999]}}}})", "9999"},
      {R"({"decoder": {"type": "WordPiece"}})", "WordPiece"},
      {R"({"model": {"vocab": {"zork": 4000000000}}})", "zork"},
      {R"({"model": {"vocab": {"zork": -1}}})", "zork"},
      {R"({"model": {"vocab": {"zork": 0}}})", "two tokens have the id 0"},
      {R"({"model": {"merges": ["zork zork"]}})", "zorkzork"},
      {R"({"model": {"merges": ["a b c"]}})", "merge 1"},
      {R"({"model": {"merges": [["a"]]}})", "merge 1"},
      {R"({"model": {"unk_token": "<?>"}})", "<?>"},
      {R"({"added_tokens": [{"id": 1e99, "content": "x"}]})", "\"id\""},
      {R"({"added_tokens": [7]})", "\"id\""},
  };
  for (const auto& entry : cases) {
    EXPECT_THAT(error_of([&] { load_style("llama2", entry.first); }),
                AllOf(HasSubstr("tokenizer.json: "), HasSubstr(entry.second), HasSubstr("; ")));
  }
}

TEST(TokenizerLoad, ADamagedFileLoadsOrGivesOneLine) {
  Mutator mutator;
  for (const char* style : {"llama3", "llama2", "qwen", "unknown"}) {
    // With few tokens, most of the damage falls on the steps.
    const std::string steps = style_document(style, R"({"model": null})");
    const std::string original = R"({"model":{"type":"BPE","unk_token":"a","merges":[["a","b"]],)"
                                 R"("vocab":{"a":0,"b":1,"ab":2}},)" +
                                 steps.substr(1);
    for (int round = 0; round < 250; ++round) {
      const std::string document = mutator.json(original);
      mutator.attempt(document, [&] {
        const Tokenizer tokenizer = load_document(document);
        const std::vector<Token> ids = tokenizer.encode("ab <s> 12 é🦉 <L>word a b\n", true);
        for (const Token id : ids) ASSERT_TRUE(id >= 0 && id < tokenizer.size()) << document;
        decode(tokenizer, ids);
      });
    }
  }
  EXPECT_GT(mutator.accepted(), 100);
  EXPECT_GT(mutator.refused(), 100);
}

}  // namespace
}  // namespace pd::test
