// What python/pd_engine is written on. Requests are the server's JSON, so both honour and refuse
// the same. No engine thread ever calls Python, and every wait is short, so that Ctrl-C is seen.

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "base/channel.h"
#include "conversation/embedder.h"
#include "engine/reply_json.h"
#include "engine/version.h"
#include "server/embeddings.h"
#include "server/reply_writer.h"
#include "server/request.h"

namespace nb = nanobind;

namespace pd::python {
namespace {

using namespace std::chrono_literals;

// For a thread that has released the GIL.
void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

class TooLong : public Error {
 public:
  using Error::Error;
};

// The server's readers tell a full context only by its code.
template <class Read>
auto read_request(const std::string& text, const Read& read) {
  const OrderedJson json = parse_ordered_json(text, "the request");
  try {
    return read(server::Field(json));
  } catch (const Error& error) {
    if (server::refusal_for(error).code == "context_length_exceeded") throw TooLong(error.what());
    throw;
  }
}

const char* name_of(ReplyDelta::Kind kind) {
  switch (kind) {
    case ReplyDelta::Kind::kContent:
      return "text";
    case ReplyDelta::Kind::kReasoning:
      return "reasoning";
    case ReplyDelta::Kind::kCallName:
      return "call";
    case ReplyDelta::Kind::kCallArguments:
      return "arguments";
    case ReplyDelta::Kind::kMarkup:
      break;
  }
  return "markup";
}

// One answer. Dropping it cancels it. For one thread at a time.
class Answering {
 public:
  Answering(server::ModelLease model, server::CompletionRequest request)
      : model_(std::move(model)),
        request_(std::move(request)),
        stream_(std::move(model_->responder->start(request_.prompts, request_.settings).front())) {}

  // What has come within a moment, as kinds and texts. The last kind is "end", with JSON.
  std::vector<std::pair<std::string, std::string>> poll() {
    std::vector<std::pair<std::string, std::string>> news;
    for (const ReplyEvent& event : stream_->poll(50ms)) {
      if (const auto* delta = std::get_if<ReplyDelta>(&event))
        news.emplace_back(name_of(delta->kind), delta->text);
      if (const auto* end = std::get_if<ReplyEnd>(&event)) news.emplace_back("end", summary(*end));
    }
    return news;
  }

  void cancel() { stream_->cancel(); }

 private:
  std::string summary(const ReplyEnd& end) const {
    const Prompt& prompt = request_.prompts.front();
    OrderedJson json = {{"finish_reason", server::finish_reason(end)},
                        {"prompt_tokens", prompt.ids.size()},
                        {"cached_tokens", end.answer.outcome.cached_tokens()},
                        {"output_tokens", end.answer.tokens.size()}};
    add_plan_and_timings(json, model_->responder->report(prompt, end.answer));
    return server::json_text(json);
  }

  server::ModelLease model_;
  server::CompletionRequest request_;
  std::unique_ptr<ReplyStream> stream_;
};

// Any thread may call it, with the GIL released.
class Loaded {
 public:
  Loaded(const std::string& model, const LoadOptions& asked, const nb::callable& on_download) {
    LoadOptions load = asked;
    load.on_warning = [kept = warnings_](std::string_view line) { kept->push(std::string(line)); };
    EngineOptions options = engine_options(model, load);
    // Downloads are reported on this thread.
    options.on_download = [&](std::string_view file, std::uint64_t done, std::uint64_t total) {
      check_signals();
      const nb::gil_scoped_acquire gil;
      on_download(std::string(file), done, total);
    };
    const auto open = std::make_shared<OpenModel>(options);
    options.on_download = nullptr;
    check_signals();
    // A forked child lacks the threads that ending the model would wait for.
    const auto end = [owner = ::getpid()](const server::ServedModel* served) {
      if (::getpid() == owner) delete served;
    };
    model_ = {new server::ServedModel(model, std::make_unique<Responder>(open, options)), end};
  }

  int context() const { return model_->engine().context(); }
  std::optional<std::string> next_warning() const { return warnings_->pop_within(0ms); }

  std::unique_ptr<Answering> start(const std::string& request) const {
    return std::make_unique<Answering>(
        model_, read_request(request, [&](const server::Field& body) {
          return (body["messages"] ? server::read_chat_request : server::read_completion_request)(
              body, *model_);
        }));
  }

  std::vector<std::vector<float>> embed(const std::string& request) const {
    const server::EmbeddingRequest asked = read_request(
        request, [&](const server::Field& body) { return read_embedding_request(body, *model_); });
    std::vector<std::vector<float>> vectors;
    const auto take = [&](const std::vector<float>& one, const Answer&) { vectors.push_back(one); };
    Embedder(*model_->responder).embed(asked.texts, asked.dimensions, take, check_signals);
    return vectors;
  }

 private:
  std::shared_ptr<Channel<std::string>> warnings_ = std::make_shared<Channel<std::string>>();
  server::ModelLease model_;
};

void define(nb::module_& module) {
  using Unlocked = nb::call_guard<nb::gil_scoped_release>;
  nb::set_leak_warnings(false);  // a daemon thread may hold a model at exit
  module.attr("version") = version();
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<TooLong> too_long(module, "PromptTooLong", error);
  module.def("new_call_id", [] { return server::random_id(9); });

  nb::class_<LoadOptions>(module, "LoadOptions")
      .def(nb::init<>())
      .def_rw("prefill", &LoadOptions::prefill)
      .def_rw("decode", &LoadOptions::decode)
      .def_rw("weights", &LoadOptions::weights)
      .def_rw("context", &LoadOptions::context)
      .def_rw("threads", &LoadOptions::threads)
      .def_rw("peers", &LoadOptions::peers)
      .def_rw("peer_key", &LoadOptions::peer_key)
      .def_rw("allow_coarser_peer", &LoadOptions::allow_coarser_peer)
      .def_rw("chat_template", &LoadOptions::chat_template)
      .def_rw("random_weights", &LoadOptions::random_weights)
      .def_rw("draft", &LoadOptions::draft)
      .def_rw("draft_device", &LoadOptions::draft_device)
      .def_rw("gpu_memory", &LoadOptions::gpu_memory)
      .def_rw("kv", &LoadOptions::kv)
      .def_rw("cache_dir", &LoadOptions::cache_dir)
      .def_rw("cache_dir_size", &LoadOptions::cache_dir_size);
  nb::class_<Answering>(module, "Answering")
      .def("poll", &Answering::poll, Unlocked())
      .def("cancel", &Answering::cancel);
  nb::class_<Loaded>(module, "Loaded")
      .def(nb::init<const std::string&, const LoadOptions&, const nb::callable&>(), Unlocked())
      .def("context", &Loaded::context)
      .def("next_warning", &Loaded::next_warning)
      .def("start", &Loaded::start, Unlocked())
      .def("embed", &Loaded::embed, Unlocked());
}

}  // namespace
}  // namespace pd::python

NB_MODULE(_pd, module) { pd::python::define(module); }
