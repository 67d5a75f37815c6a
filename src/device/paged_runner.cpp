#include "device/paged_runner.h"

namespace pd {

PagedRunner::PagedRunner(std::shared_ptr<const Model> model, const RunnerOptions& options,
                         std::unique_ptr<KvMemory> memory, std::vector<std::size_t> page_bytes,
                         std::size_t spare_bytes, int step_tokens, const Capacity::Drafts& drafts,
                         const Capacity::Streaming& streaming)
    : model_(std::move(model)),
      memory_(std::move(memory)),
      pages_(*memory_, Retention(model_->spec), std::move(page_bytes),
             options.kv_bytes ? options.kv_bytes : spare_bytes),
      progress_(model_->spec,
                fit_capacity(model_->spec, options,
                             pages_.positions_that_fit(options.step_tokens > 0 ? options.step_tokens
                                                                               : step_tokens),
                             step_tokens, drafts, streaming)) {}

void PagedRunner::open(SeqId seq, std::optional<Prefix> from) {
  progress_.open(seq, from);
  pages_.open(seq, from);
  give_back(seq);
}

bool PagedRunner::reserve(SeqId seq, int length) {
  return pages_.reserve(seq, {progress_.length(seq), length}, progress_.checkpoints(seq));
}

void PagedRunner::set_checkpoints(SeqId seq, const Positions& positions) {
  progress_.set_checkpoints(seq, positions);
  give_back(seq);
}

void PagedRunner::truncate(SeqId seq, int length) {
  progress_.truncate(seq, length);
  pages_.truncate(seq, length);
  give_back(seq);
  forget(seq);
}

void PagedRunner::close(SeqId seq) {
  progress_.close(seq);
  pages_.close(seq);
  forget(seq);
}

void PagedRunner::submit(Step step) {
  std::vector<ItemResult> results = progress_.check(step);
  std::vector<SeqId> admitted;
  for (std::size_t i = 0; i < results.size(); ++i) {
    const Item& item = step.items[i];
    if (!results[i].ok()) continue;
    if (pages_.prepare(item, step.layers, progress_.checkpoints(item.seq))) {
      progress_.advance(item, step.layers);
      admitted.push_back(item.seq);
    } else {
      results[i] = ItemResult::out_of_memory();
    }
  }
  keep_ok_items(step, results);
  launch(std::move(step), std::move(results));
  for (const SeqId seq : admitted) give_back(seq);
}

void PagedRunner::export_kv(SeqId seq, Range tokens, const KvSink& sink) {
  for (const KvSlab& outline : progress_.outline_export(seq, tokens)) sink(filled(seq, outline));
}

bool PagedRunner::import_kv(SeqId seq, const KvSlab& slab) {
  progress_.check_import(seq, slab);
  if (!pages_.prepare(seq, slab, progress_.checkpoints(seq))) return false;
  if (!slab.is_blank()) write_kv(seq, slab);
  progress_.advance(seq, slab);
  give_back(seq);
  return true;
}

void PagedRunner::feed_tee(const Item& item, int layer) {
  for (const KvSlab& outline : outline_tee(item, layer)) item.tee(filled(item.seq, outline));
}

KvSlab PagedRunner::filled(SeqId seq, const KvSlab& outline) {
  return outline.is_blank() ? outline : read_kv(seq, outline);
}

void PagedRunner::give_back(SeqId seq) {
  pages_.give_back(seq, progress_.length(seq), progress_.checkpoints(seq));
}

}  // namespace pd
