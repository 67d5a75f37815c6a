// The part of the scheduler that says what goes to the disk, and when to look there.

#include <algorithm>
#include <utility>

#include "scheduler/scheduler.h"

namespace pd {

// Returns false if the disk is not worth a look. Otherwise the job has its place but gets no step,
// while a second sequence is filled. `held` is what its own can go on from.
bool Scheduler::restore(SeqId seq, Job& job, Positions held) {
  const int most = job.is_scoring() ? job.scored : job.known() - 1;
  // A tee needs states and windows on the way, and a frugal job has no room for a second set.
  if (!job.is_saved || most - job.confirmed < saved::kLeastTokens || job.is_frugal ||
      (job.request.tee && !retention_.keeps_all(most))) {
    return false;
  }
  held.erase(held.upper_bound(job.confirmed), held.end());
  held.insert(job.confirmed);
  held.erase(0);
  job.parts.clear();
  job.checkpoints.clear();
  job.has_room = false;
  job.submitted = job.confirmed;
  job.restoring = std::make_shared<std::atomic<bool>>(false);

  const SeqId filled = next_seq_++;
  filling_.insert(filled);
  restorer_->start({.seq = filled,
                    .from = {seq, job.confirmed},
                    .checkpoints = retention_.keeps_all(job.limit) ? Positions() : held,
                    .tokens = job.tokens,
                    .salt = job.request.cache_salt,
                    .most = most,
                    .is_cancelled = job.restoring},
                   here<saved::Restorer::Result>([this, seq, filled, held](const auto& result) {
                     on_restored(seq, filled, held, result);
                   }));
  return true;
}

void Scheduler::on_restored(SeqId seq, SeqId filled, const Positions& held,
                            const saved::Restorer::Result& result) {
  filling_.erase(filled);
  Job* job = find(seq);
  if (!job) return decode_.worker->close(filled);
  job->restoring.reset();
  if (result.lacks_memory && evict(*job, decode_) && restore(seq, *job, held)) return;
  if (result.length > 0) {
    job = &(active_[filled] = std::move(active_.extract(seq).mapped()));
    decode_.worker->close(std::exchange(seq, filled));
    job->confirm(kCache, {job->confirmed, result.length});
  }
  // As in memory, where it parts from another shows where more may do so.
  if (result.shared > job->confirmed + kPageTokens && !job->request.handover) {
    job->request.checkpoint_hints.push_back(result.shared);
  }
  go_on(seq, *job, held);
}

// The saver gets a sequence of its own, which shares the job's memory. An answer's checkpoints are
// not worth their states on the disk.
void Scheduler::save(SeqId seq, const Job& job) {
  if (!job.is_saved || job.restoring) return;
  Positions ends = held_by(job);
  const int length = ends.empty() ? 0 : *ends.rbegin();
  if (length < saved::kLeastTokens) return;
  const bool keeps_all = retention_.keeps_all(length);
  std::erase_if(ends,
                [&](int end) { return end < length && (keeps_all || end > job.prompt_length()); });
  const SeqId copy = next_seq_++;
  decode_.worker->open(copy, Prefix{seq, length});
  if (!keeps_all) decode_.worker->set_checkpoints(copy, ends);
  saver_->add({copy,
               {job.tokens.begin(), job.tokens.begin() + length},
               job.request.cache_salt,
               std::move(ends)});
}

}  // namespace pd
