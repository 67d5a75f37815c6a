#include <nlohmann/json.hpp>
#include <sstream>

#include "base/files.h"
#include "engine/model_text.h"
#include "engine/tokenizer_check.h"
#include "model/gguf/file.h"
#include "model/gguf/writer.h"
#include "support/support.h"

namespace pd::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class GgufText : public testing::Test {
 protected:
  ModelText open(const EngineOptions& options = {}) const {
    return {dir.write("a.gguf", file.bytes()), options};
  }
  std::vector<Token> encode(std::string_view input) const {
    return open().tokenizer().encode(input, true);
  }
  std::string refusal() const {
    return error_of([&] { open().tokenizer(); });
  }
  std::string render(const EngineOptions& options = {}) const {
    constexpr std::string_view kChat = R"([{"role": "user", "content": "ab"}])";
    return open(options).chat_template().render(parse_ordered_json(kChat, "the test")).text();
  }

  void use_bytes(const std::string& pre) {
    file.keys = {{"tokenizer.ggml.model", text("gpt2")},
                 {"tokenizer.ggml.pre", text(pre)},
                 {"tokenizer.ggml.tokens", texts({"<s>", "a", "b", "ab", "ba", "<x>", "[PAD6]"})},
                 {"tokenizer.ggml.token_type", floats({3, 1, 1, 1, 1, 4, 5})},
                 {"tokenizer.ggml.merges", texts({"a b"})},
                 {"tokenizer.ggml.bos_token_id", u32(0)}};
  }

  TempDir dir;
  GgufWriter file;
};

TEST_F(GgufText, MergesByScoreAndThenFromTheLeft) {
  file.add_pieces({{"a", 0}, {"b", 0}, {"c", 0}, {"bc", -1}, {"ab", -1}, {"ca", -0.5}});
  file.keys["tokenizer.ggml.add_bos_token"] = flag(false);
  file.keys["tokenizer.ggml.add_space_prefix"] = flag(false);
  EXPECT_THAT(encode("abc"), ElementsAre(7, 5));
  EXPECT_THAT(encode("bca"), ElementsAre(4, 8));
}

TEST_F(GgufText, SentencePieceHasBosASpaceAndBytesByDefault) {
  file.add_pieces({{"▁", -2}, {"a", -3}, {"▁a", -1}, {"<0x0A>", 0}});
  EXPECT_THAT(encode("a\n?"), ElementsAre(1, 5, 6, 0));
  EXPECT_THAT(encode("a</s>a</s> a"), ElementsAre(1, 5, 2, 5, 2, 3, 5));
  const Tokenizer tokenizer = open().tokenizer();
  EXPECT_EQ(tokenizer.token_bytes(5) + tokenizer.token_bytes(6), " a\n");
  EXPECT_EQ(tokenizer.token_bytes(5, true), "a");
  file.keys["tokenizer.ggml.add_eos_token"] = flag(true);
  EXPECT_THAT(encode("a"), ElementsAre(1, 5, 2));
}

TEST_F(GgufText, PreDecidesBosAndWholeWordLookUp) {
  use_bytes("llama-bpe");
  EXPECT_THAT(encode("ba"), ElementsAre(0, 4));
  file.keys["tokenizer.ggml.add_bos_token"] = flag(false);
  EXPECT_THAT(encode("ba"), ElementsAre(4));
  use_bytes("qwen2");
  EXPECT_THAT(encode("ba"), ElementsAre(2, 1));
  const std::vector<std::pair<std::string, std::vector<Token>>> others = {
      {"lfm2", {0, 4}}, {"pixtral", {0, 4}}, {"glm4", {4}}, {"gpt-4o", {2, 1}}, {"qwen35", {2, 1}}};
  for (const auto& [pre, ids] : others) {
    use_bytes(pre);
    EXPECT_EQ(encode("ba"), ids) << pre;
  }
}

TEST_F(GgufText, Gemma4MergesPiecesByRankAndAlwaysHasBos) {
  // By score, "▁a" would come first.
  file.add_pieces({{"▁", 0},
                   {"a", 0},
                   {"b", 0},
                   {"ab", -9},
                   {"▁a", -1},
                   {"\n", 0},
                   {"\n\n", 0},
                   {"<0x3F>", 0}});
  file.keys["tokenizer.ggml.model"] = text("gemma4");
  file.keys["tokenizer.ggml.merges"] = texts({"\n \n", "a b", "▁ a"});
  file.keys["tokenizer.ggml.bos_token_id"] = u32(1);
  file.keys["tokenizer.ggml.add_bos_token"] = flag(false);
  EXPECT_THAT(encode("a ab a\n\n\n?"), ElementsAre(1, 4, 3, 6, 7, 9, 8, 10));
  const Tokenizer tokenizer = open().tokenizer();
  EXPECT_EQ(tokenizer.token_bytes(7, true) + tokenizer.token_bytes(10), " a?");
}

TEST_F(GgufText, GemmasTurnMarkersAreControlTokensThoughLeftNormal) {
  file.add_pieces({{"<start_of_turn>", 0}, {"<end_of_turn>", 0}, {"<b>", 0}});
  EXPECT_THAT(encode("<start_of_turn><end_of_turn>"), ElementsAre(1, 3, 4));
  EXPECT_THAT(open().tokenizer().added_tokens(), ElementsAre(0, 1, 2, 3, 4));
}

// In quadratic time, this would not end.
TEST_F(GgufText, AMegabyteOfSpacesIsSplitAtOnce) {
  for (const char* pre : {"deepseek-llm", "falcon", "gpt-4o", "qwen35"}) {
    use_bytes(pre);
    EXPECT_THAT(encode(std::string(1 << 20, ' ') + "1ab"), ElementsAre(3)) << pre;
  }
}

TEST_F(GgufText, TypesDecideWhatIsFoundAndPrinted) {
  use_bytes("gpt-2");
  EXPECT_THAT(encode("a<s>ab<x>"), ElementsAre(1, 0, 3, 5));
  const Tokenizer tokenizer = open().tokenizer();
  EXPECT_TRUE(tokenizer.is_special(0));
  EXPECT_FALSE(tokenizer.is_special(5));
  EXPECT_EQ(tokenizer.token_bytes(5) + tokenizer.token_bytes(6), "<x>");
  file.keys.erase("tokenizer.ggml.token_type");
  EXPECT_THAT(encode("a<s>"), ElementsAre(1, 0));
}

TEST_F(GgufText, RefusesByName) {
  EXPECT_FALSE(open().has_tokenizer());
  const std::vector<std::array<std::string, 3>> cases = {
      {"model", text("none"), "has no tokenizer; give the prompt as token ids"},
      {"model", text("bert"), "a.gguf: the tokenizer model \"bert\" is not supported"},
      {"pre", text("kimi-k2"), "the pre-tokenizer \"kimi-k2\" is not supported"},
      {"pre", text("default"), "names no pre-tokenizer"},
      {"merges", texts({"ab"}), "\"ab\" is not a pair"},
      {"merges", texts({"a a"}), "a merge needs \"aa\""},
      {"token_type", floats({1}), "7 tokens but 1 types"},
      {"token_type", floats({7}), "from 0 to 6"},
      {"tokens", texts({"\xFF", "a", "b", "ab", "", "", ""}), "token 0 is not valid UTF-8"},
      {"eos_token_id", u32(7), "token id 7 is outside"},
      {"metaspace.prepend_scheme", text("first"), "prepend_scheme is not supported"},
      {"normalizer.lowercase", flag(true), "lowercase is not supported"}};
  for (const auto& [key, value, message] : cases) {
    use_bytes("gpt-2");
    file.keys["tokenizer.ggml." + key] = value;
    EXPECT_THAT(refusal(), HasSubstr(message));
  }
}

TEST_F(GgufText, ADownloadIsRefusedOnlyForATokenizerThatWeCannotRead) {
  const auto check = [&] { tokenizer_check().gguf(gguf::File(dir.write("a.gguf", file.bytes()))); };
  EXPECT_NO_THROW(check());
  use_bytes("qwen2");
  EXPECT_NO_THROW(check());
  use_bytes("kimi-k2");
  EXPECT_THAT(error_of(check), HasSubstr("is not supported"));
  dir.write("tokenizer.json", R"({"model": {"type": "Unigram"}})");
  EXPECT_THAT(error_of([&] { tokenizer_check().folder(dir.path()); }), HasSubstr("Unigram"));
}

TEST_F(GgufText, TemplateSeesTheSpecialTokens) {
  file.add_pieces({});
  EXPECT_FALSE(open().has_chat_template());
  file.keys["tokenizer.chat_template"] = text("{{ messages[0].content + eos_token }}");
  EXPECT_EQ(render(), "<s>ab</s>");
  EXPECT_EQ(render({.chat_template = dir.write("t.jinja", "{{ bos_token }}!")}), "<s>!");
  file.keys["tokenizer.chat_template.tool_use"] = text("tools");
  constexpr std::string_view kChat = R"({"messages": [{"role": "user"}], "tools": [{}]})";
  EXPECT_EQ(open().chat_template().render(parse_ordered_json(kChat, "the test")).text(),
            "<s>tools");
  file.keys["tokenizer.chat_template"] = text("{% if %}");
  EXPECT_THAT(error_of([&] { render(); }), HasSubstr("a.gguf fails"));
}

TEST_F(GgufText, ALlama3ChatHasExactlyOneBos) {
  use_bytes("llama-bpe");
  for (const std::string opening : {"", "<s>", "{{- bos_token }}"}) {
    file.keys["tokenizer.chat_template"] = text(opening + "{{ messages[0].content }}");
    EXPECT_EQ(render(), "<s>ab");
  }
}

TEST_F(GgufText, AChatOpensWithBosIfTheTokenizerAsksForOne) {
  const auto prompt = [&](const std::string& opening) {
    file.keys["tokenizer.chat_template"] = text(opening + "{{ messages[0].content }}");
    return render();
  };
  file.add_pieces({});
  for (const char* opening : {"", "<s>", "{{ bos_token }}", "{# no bos_token #}",
                              "{% if messages[2] %}{{ bos_token }}{% endif %}"}) {
    EXPECT_EQ(prompt(opening), "<s>ab") << opening;
  }
  EXPECT_EQ(prompt(" <s>"), " <s>ab");
  file.keys["tokenizer.ggml.add_bos_token"] = flag(false);
  EXPECT_EQ(prompt(""), "ab");
  use_bytes("tekken");
  EXPECT_EQ(prompt(""), "<s>ab");
  use_bytes("qwen2");
  EXPECT_EQ(prompt(""), "ab");
}

TEST_F(GgufText, Phi3sMarkersSwallowTheSpaceAfterThem) {
  file.add_pieces({{"▁", -2}, {"a", -3}, {"▁a", -1}, {"<0x0A>", 0}});
  EXPECT_THAT(encode("</s>\na"), ElementsAre(1, 2, 3, 6, 4));
  for (const char* name : {"Phi3", "Phi-3.5 mini"}) {
    file.keys["general.name"] = text(name);
    EXPECT_THAT(encode("</s>\na"), ElementsAre(1, 2, 5));
    EXPECT_THAT(encode("<s>\na"), ElementsAre(1, 1, 3, 6, 4));
  }
}

TEST_F(GgufText, RefusesAFileThatChangedAfterItWasOpened) {
  use_bytes("gpt-2");
  file.keys["tokenizer.chat_template"] = text("hello");
  for (const int size : {0, 100, 5000}) {
    ModelText opened = open();
    std::filesystem::resize_file(dir.path() / "a.gguf", size);
    EXPECT_TRUE(opened.has_tokenizer());  // It was read on opening.
    EXPECT_THAT(error_of([&] { opened.tokenizer(); }), HasSubstr("a.gguf was changed"));
    EXPECT_THAT(error_of([&] { opened.chat_template(); }), HasSubstr("a.gguf was changed"));
  }
}

TEST_F(GgufText, PublicVocabulariesGiveTheirVectors) {
  if (!public_data()) GTEST_SKIP() << "PD_TEST_DATA does not name a folder of public vocabularies";
  constexpr std::string_view kEnd = "\n__ggml_vocab_test__\n";
  for (const std::string name : {"gpt-2", "llama-spm"}) {
    const std::string path = *public_data() / "vocab" / ("ggml-vocab-" + name + ".gguf");
    const Tokenizer tokenizer = ModelText(path, {}).tokenizer();
    const std::string inputs = read_file(path + ".inp");
    std::istringstream answers(read_file(path + ".out"));
    int count = 0;
    for (std::size_t at = 0; at < inputs.size(); ++count) {
      const std::string input = inputs.substr(at, inputs.find(kEnd, at) - at);
      at += input.size() + kEnd.size();
      std::string answer;
      std::getline(answers, answer);
      std::string ids;
      for (const Token id : tokenizer.encode(input, false)) ids += " " + std::to_string(id);
      EXPECT_EQ(ids, answer) << name << ": " << input;
    }
    EXPECT_EQ(count, 46);
  }
}

}  // namespace
}  // namespace pd::test
