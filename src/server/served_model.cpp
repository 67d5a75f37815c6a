#include "server/served_model.h"

#include "server/responses.h"
#include "text/reply/reply.h"

namespace pd::server {
namespace {

class GrammarGuide final : public TokenGuide {
 public:
  explicit GrammarGuide(Matcher matcher) : matcher_(std::move(matcher)) {}

  std::vector<std::uint32_t> allowed() override { return matcher_.allowed(); }
  void accept(Token token) override { matcher_.accept(token); }

 private:
  Matcher matcher_;
};

}  // namespace

ServedModel::ServedModel(Llm& loaded, std::string model_name)
    : llm(loaded),
      engine(LlmAccess::engine(llm)),
      name(std::move(model_name)),
      tokenizer(engine.text().tokenizer()),
      eos(engine.default_request().eos),
      markers(marker_tokens(tokenizer)),
      thinks(tokenizer.encode(kThinkOpen, false).size() == 1) {
  if (!engine.text().has_chat_template()) return;
  template_ = engine.text().chat_template();
  tool_style = find_tool_style(*template_);
}

const ChatTemplate& ServedModel::chat_template() const {
  if (!template_) {
    throw ApiError(400,
                   "the model has no chat template; use /v1/completions, or start the server with "
                   "--chat-template");
  }
  return *template_;
}

std::shared_ptr<TokenGuide> ServedModel::guide(const Grammar& grammar) const {
  const std::lock_guard lock(index_mutex_);
  if (!index_) {
    index_ = std::make_shared<TokenIndex>(tokenizer, engine.model().spec.vocab, eos);
  }
  return std::make_shared<GrammarGuide>(Matcher(grammar, index_));
}

}  // namespace pd::server
