#include "device/paged_runner.h"

namespace pd {

PagedRunner::PagedRunner(std::shared_ptr<const Model> model, const RunnerOptions& options,
                         std::unique_ptr<PageMemory> memory, std::size_t spare_bytes,
                         int step_tokens)
    : model_(std::move(model)),
      memory_(std::move(memory)),
      pages_(*memory_, (options.kv_bytes ? options.kv_bytes : spare_bytes) / memory_->page_bytes()),
      progress_(model_->spec, fit_capacity(model_->spec, options, pages_.free_pages() * kPageTokens,
                                           step_tokens)) {}

void PagedRunner::open(SeqId seq, std::optional<Prefix> from) {
  progress_.open(seq, from);
  pages_.open(seq, from);
}

bool PagedRunner::reserve(SeqId seq, int length) {
  return pages_.make_writable(seq, {progress_.length(seq), length});
}

void PagedRunner::truncate(SeqId seq, int length) {
  progress_.truncate(seq, length);
  pages_.truncate(seq, length);
  forget(seq);
}

void PagedRunner::close(SeqId seq) {
  progress_.close(seq);
  pages_.close(seq);
  forget(seq);
}

void PagedRunner::export_kv(SeqId seq, Range tokens, const KvSink& sink) {
  progress_.check_export(seq, tokens);
  if (tokens.empty()) return;
  for (int layer = 0; layer < model_->spec.layer_count(); ++layer) {
    sink(slab_of(seq, layer, tokens));
  }
}

KvSlab PagedRunner::slab_of(SeqId seq, int layer, Range tokens) {
  return model_->spec.kv_width(layer) > 0 ? read_kv(seq, layer, tokens) : KvSlab{layer, tokens};
}

bool PagedRunner::import_kv(SeqId seq, const KvSlab& slab) {
  progress_.check_import(seq, slab);
  if (!pages_.make_writable(seq, slab.tokens)) return false;
  if (slab.width > 0) write_kv(seq, slab);
  progress_.advance(seq, slab);
  return true;
}

std::vector<ItemResult> PagedRunner::admit(const Step& step) {
  std::vector<ItemResult> results = progress_.check(step);
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Item& item = step.items[i];
    if (!results[i].ok()) continue;
    if (pages_.make_writable(item.seq, {item.start, item.end()})) {
      progress_.advance(item, step.layers);
    } else {
      results[i] = ItemResult::out_of_memory();
    }
  }
  return results;
}

}  // namespace pd
