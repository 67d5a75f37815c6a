#include "device/chained_runner.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "base/error.h"
#include "device/finished_steps.h"
#include "device/progress.h"

namespace pd {
namespace {

Capacity least_of(const std::vector<Link>& links) {
  Capacity all = links.front().runner->capacity();
  for (const Link& link : links) {
    const Capacity one = link.runner->capacity();
    all.context = std::min(all.context, one.context);
    all.step_tokens = std::min(all.step_tokens, one.step_tokens);
    all.step_outputs = std::min(all.step_outputs, one.step_outputs);
    all.drafts = {std::min(all.drafts.step_tokens, one.drafts.step_tokens),
                  std::min(all.drafts.longest, one.drafts.longest),
                  std::max(all.drafts.token_cost, one.drafts.token_cost),
                  all.drafts.exact && one.drafts.exact,
                  std::max(all.drafts.first_cost, one.drafts.first_cost)};
  }
  return all;
}

// Those of `layers` that the link has, in its own numbers.
Range own_layers(const Link& link, Range layers) {
  return {std::max(layers.begin - link.layers.begin, 0),
          std::min(layers.end, link.layers.end) - link.layers.begin};
}

KvSink renumbered(KvSink sink, const Link& link) {
  return [to = std::move(sink), first = link.layers.begin](KvSlab slab) {
    slab.layer += first;
    to(std::move(slab));
  };
}

class ChainedRunner : public Runner {
 public:
  ChainedRunner(std::shared_ptr<const Model> model, std::vector<Link> links)
      : model_(std::move(model)),
        links_(std::move(links)),
        progress_(model_->spec, least_of(links_)) {
    const Retention& retention = progress_.retention();
    for (const Link& link : links_) {
      const Positions full = {capacity().context};
      shares_.push_back(1.0 * Retention(part_of(model_, link.layers)->spec).bytes(full) /
                        retention.bytes(full));
    }
  }

  Capacity capacity() const override { return progress_.capacity(); }

  // Every link takes its share of each sequence, so the fullest decides.
  std::size_t free_kv_bytes() const override {
    double least = INFINITY;
    for (std::size_t i = 0; i < links_.size(); ++i)
      least = std::min(least, static_cast<double>(links_[i].runner->free_kv_bytes()) / shares_[i]);
    return static_cast<std::size_t>(least);
  }

  void open(SeqId seq, std::optional<Prefix> from) override {
    progress_.open(seq, from);
    for (Link& link : links_) link.runner->open(seq, from);
  }

  bool reserve(SeqId seq, int length) override {
    return std::ranges::all_of(links_,
                               [&](Link& link) { return link.runner->reserve(seq, length); });
  }

  int length(SeqId seq) const override { return progress_.length(seq); }

  void set_checkpoints(SeqId seq, const Positions& positions) override {
    progress_.set_checkpoints(seq, positions);
    for (Link& link : links_) link.runner->set_checkpoints(seq, positions);
  }

  int resumable(SeqId seq, int wanted) const override { return progress_.resumable(seq, wanted); }

  void truncate(SeqId seq, int length) override {
    progress_.truncate(seq, length);
    for (Link& link : links_) link.runner->truncate(seq, length);
    sequences_.erase(seq);
  }

  void close(SeqId seq) override {
    progress_.close(seq);
    for (Link& link : links_) link.runner->close(seq);
    sequences_.erase(seq);
  }

  void submit(Step step) override {
    std::vector<ItemResult> results = progress_.check(step);
    for (std::size_t i = 0; i < results.size(); ++i) {
      Item& item = step.items[i];
      if (!results[i].ok()) continue;
      // No link may run out once an earlier one has moved on.
      const auto has_room = [&](Link& link) {
        const Range own = own_layers(link, step.layers);
        return own.empty() || link.runner->reserve_for(item, own);
      };
      if (!std::ranges::all_of(links_, has_room)) {
        results[i] = ItemResult::out_of_memory();
        continue;
      }
      progress_.advance(item, step.layers);
      if (item.tokens.empty()) item.tokens = {sequences_[item.seq].sampled};
    }
    keep_ok_items(step, results);

    std::vector<ItemResult> computed(step.items.size());
    for (Link& link : links_) {
      if (!step.items.empty() && !own_layers(link, step.layers).empty()) run(link, step, computed);
    }
    merge_results(results, std::move(computed));
    done_.push(std::move(results));
  }

  bool finished() override { return true; }
  std::vector<ItemResult> collect() override { return done_.pop(); }

  void export_kv(SeqId seq, Range tokens, const KvSink& sink) override {
    if (progress_.outline_export(seq, tokens).empty()) return;
    for (Link& link : links_) link.runner->export_kv(seq, tokens, renumbered(sink, link));
  }

  bool import_kv(SeqId seq, const KvSlab& slab) override {
    progress_.check_import(seq, slab);
    const Link& link =
        *std::ranges::find_if(links_, [&](const Link& one) { return slab.layer < one.layers.end; });
    KvSlab own = slab;
    own.layer -= link.layers.begin;
    if (!link.runner->import_kv(seq, own)) return false;
    progress_.advance(seq, slab);
    return true;
  }

 private:
  struct Sequence {
    Token sampled = 0;
    std::map<int, std::vector<float>> between;  // an item's hidden state, by its start
  };

  // An item that has failed goes on, so that all links stay at one position.
  void run(Link& link, const Step& step, std::span<ItemResult> computed) {
    const bool is_last = &link == &links_.back();
    Step own = {own_layers(link, step.layers), step.items};
    const bool passes_on = !is_last && own.layers.end == link.layers.size();
    for (Item& item : own.items) {
      if (item.tee) item.tee = renumbered(std::move(item.tee), link);
      if (!is_last) item.outputs = 0;
      item.want_hidden &= is_last;
      if (link.layers.begin == 0 || own.layers.begin > 0) continue;
      auto held = sequences_[item.seq].between.extract(item.start);
      if (!held) fail("an earlier device failed on these tokens");
      item.hidden = std::move(held.mapped());
      item.hidden.resize(item.tokens.size() * model_->spec.hidden);
    }
    link.runner->submit(std::move(own));
    std::vector<ItemResult> results = link.runner->collect();
    for (std::size_t i = 0; i < results.size(); ++i) {
      const Item& item = step.items[i];
      Sequence& sequence = sequences_[item.seq];
      if (passes_on) sequence.between[item.start] = std::exchange(results[i].hidden, {});
      if (!results[i].tokens.empty()) sequence.sampled = results[i].tokens.back();
      if (!results[i].ok()) results[i] = ItemResult::failure(results[i].error);
      if (computed[i].ok()) computed[i] = std::move(results[i]);
    }
  }

  std::shared_ptr<const Model> model_;
  std::vector<Link> links_;
  std::vector<double> shares_;  // [links], of a sequence's memory
  Progress progress_;
  std::map<SeqId, Sequence> sequences_;
  FinishedSteps done_;
};

}  // namespace

std::unique_ptr<Runner> make_chained_runner(std::shared_ptr<const Model> model,
                                            std::vector<Link> links) {
  return std::make_unique<ChainedRunner>(std::move(model), std::move(links));
}

}  // namespace pd
