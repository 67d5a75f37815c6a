// What is refused before its weights are downloaded.

#include "base/error.h"
#include "model/gguf/file.h"
#include "model/gguf/writer.h"
#include "model/hub/hub_fixture.h"

namespace pd::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

class Preflight : public HubTest {
 protected:
  void expect_refusal(const std::string& cause, const TextCheck& check = {}) {
    server.take_requests();
    EXPECT_THAT(error_of([&] { find_model(id, ModelFiles::kAll, settings, {}, check); }),
                HasSubstr(cause));
    EXPECT_THAT(weight_ranges(), IsEmpty()) << cause;
    ++model.commit.back();  // The next case is another revision.
  }

  void serve(const GgufWriter& file) {
    model.files = {{"tiny-Q8_0.gguf", file.bytes()}};
    id = model.id + ":Q8_0";
  }

  GgufWriter gguf = GgufWriter::model();
};

TEST_F(Preflight, JudgesTheConfig) {
  for (const auto& [keys, cause] : std::map<std::string, std::string>{
           {R"("model_type": "qwen4_exp")", "model_type \"qwen4_exp\" is not supported"},
           {R"("quantization_config": {"quant_method": "hqq"})", "quant_method \"hqq\""},
           {R"("rope_scaling": {"type": "dynamic"})", "\"dynamic\" is not supported"}}) {
    model.files["config.json"] = config_with(keys);
    expect_refusal(cause);
  }
  shard_the_model();
  expect_refusal("is not supported");
  EXPECT_THAT(checked_files(find(ModelFiles::kTokenizer)), Contains("tokenizer.json"));
}

TEST_F(Preflight, JudgesTheHeadersOfSafetensors) {
  tensors["lm_head.weight"].dtype = "F8_E4M3";
  model.files[kWeights] = SafetensorsFile(tensors).bytes();
  expect_refusal("Acme/Tiny-Chat: the tensor lm_head.weight has type \"F8_E4M3\"");
  model.files[kWeights].pop_back();
  expect_refusal("on the hub, Acme/Tiny-Chat/model.safetensors is truncated");
  tensors.erase("lm_head.weight");  // as in a classifier
  shard_the_model();
  expect_refusal("lacks the tensor lm_head.weight");
}

TEST_F(Preflight, LetsTheCallerJudgeTheTokenizer) {
  const TextCheck check = {
      .folder = [](auto& folder) { fail("no {}", read_file(folder / "tokenizer.json")); },
      .gguf = [](auto& file) { fail("no {}", *file.metadata().text("general.architecture")); }};
  expect_refusal(R"(no {"model": {}})", check);
  serve(gguf);
  expect_refusal("no llama", check);
}

// Muse's settings are partly in the values of tensors, which the header does not have.
TEST_F(Preflight, AcceptsAGgufWhoseSettingsItCannotSeeYet) {
  gguf = GgufWriter::model("muse-glimmer");
  for (const std::string layer : {"blk.0.", "blk.1."}) {
    gguf.add(layer + "attn_gate.weight", {32, 32});
    for (const char* name : {"post_attention_norm.weight", "post_ffw_norm.weight"}) {
      gguf.add(layer + name, {32});
    }
    for (const char* name : {"attn_q_norm.weight", "attn_k_norm.weight"}) {
      gguf.add(layer + name, {16});
    }
  }
  serve(gguf);
  EXPECT_EQ(find(ModelFiles::kAll).filename(), "tiny-Q8_0.gguf");
}

TEST_F(Preflight, JudgesAGgufHeader) {
  gguf.tensors["blk.1.ffn_down.weight"].type = 15;
  serve(gguf);
  expect_refusal("tiny-Q8_0.gguf: the type Q8_K, of blk.1.ffn_down.weight, is not supported");
  gguf = GgufWriter::model();
  gguf.add("blk.0.ffn_gate_inp.weight", {4, 32});
  serve(gguf);
  expect_refusal("the tensor \"blk.0.ffn_gate_inp.weight\" is not supported");
  serve(GgufWriter::model("qwen4exp"));
  expect_refusal("the architecture \"qwen4exp\" is not supported");
  EXPECT_EQ(find(ModelFiles::kTokenizer).filename(), "tiny-Q8_0.gguf");
}

TEST_F(Preflight, JudgesEveryPart) {
  gguf.tensors["output_norm.weight"].type = 9;
  const std::array parts = split_in_two(gguf);
  model.files = {{"Q2/tiny-00001-of-00002.gguf", parts[0]},
                 {"Q2/tiny-00002-of-00002.gguf", parts[1]}};
  id = model.id + ":Q2";
  expect_refusal("the type Q8_1, of output_norm.weight,");
}

TEST_F(Preflight, ReadsALongHeaderInStepsAndLittleMore) {
  gguf.keys["general.description"] = text(std::string(300'000, 'x'));
  gguf.add("token_embd.weight", {20'000, 32});
  gguf.add("rope_freqs.weight", {8});  // whose numbers are not in the header
  serve(gguf);
  model.head_faults["tiny-Q8_0.gguf"] = {Fault::kUnavailable, Fault::kCut, Fault::kIgnoreRange};
  EXPECT_EQ(read_file(find()), gguf.bytes());
  std::vector<std::string> ranges;
  for (const SeenRequest& request : server.take_requests()) {
    if (request.at_store) ranges.push_back(request.range);
  }
  EXPECT_THAT(ranges, ElementsAre("bytes=0-131071", "bytes=0-131071", "bytes=10000-131071",
                                  "bytes=131072-524287", ""));
}

TEST_F(Preflight, ChecksTheDiskForAGgufFileToo) {
  serve(gguf);
  model.files.begin()->second.resize(1 << 20);
  const std::uint64_t free = std::filesystem::space(temp.path()).available;
  if (free >> 37) GTEST_SKIP() << "a file larger than this disk may not fit the address space";
  model.size = std::to_string(free + (std::uint64_t{8} << 30));
  EXPECT_THAT(failure(), AllOf(HasSubstr("more on disk"), HasSubstr("HF_HUB_CACHE")));
  EXPECT_THAT(weight_ranges(), IsEmpty());
}

}  // namespace
}  // namespace pd::test
