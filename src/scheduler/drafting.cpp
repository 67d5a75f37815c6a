// The part of the scheduler that adds guesses to answers' steps, and takes the wrong ones back.
//
// A plain step is queued before the token ahead of it is known, and a draft has to wait for that
// token. Where an answer waits depends on its tokens alone, and never on which result came first.

#include <algorithm>
#include <numeric>
#include <system_error>
#include <utility>

#include "scheduler/checkpoints.h"
#include "scheduler/scheduler.h"

namespace pd {
namespace {

constexpr int kMostUnreadHidden = 32;  // rows

// Ends the draft before an end token, or one that the guide forbids. With an editor, it also gives
// the edits that follow each guess.
std::vector<LogitEdits> fit_to_answer(Draft& draft, std::span<const Token> eos,
                                      const LogitEdits& first, std::optional<LogitEditor>& editor) {
  std::vector<LogitEdits> edits;
  for (std::size_t i = 0; i < draft.size(); ++i) {
    const Token token = draft[i].token;
    if (std::ranges::count(eos, token) > 0 ||
        !(edits.empty() ? first : edits.back()).allows(token)) {
      draft.resize(i);
    } else if (editor) {
      editor->accept(token);
      edits.push_back(editor->edits());
    }
  }
  return edits;
}

}  // namespace

// One answer's share of the work on another thread.
struct Scheduler::Proposal {
  SeqId seq = 0;
  Draft draft;
  std::vector<LogitEdits> edits;

  std::vector<Token> eos;
  LogitEdits first_edits;
  std::optional<LogitEditor> editor;
};

bool Scheduler::may_draft(const Job& job) const {
  return (drafters_.lookup || drafters_.forced || drafters_.model) && !job.drafting.has_failed &&
         !job.is_frugal && !job.request.tee && job.limit > job.prompt_length() + 2;
}

int Scheduler::longest_draft(const Job& job) const {
  // Each guess takes a copy of the recurrent states, and GPUs are quickest up to eight tokens.
  const Capacity::Drafts& can = decode_.worker->capacity().drafts;
  const int most = can.exact && !retention_.is_recurrent() ? can.longest : 7;
  return std::min({most, can.longest, drafters_.longest, job.limit - job.known() - 1});
}

// Where a draft's length changes the rounding, a lone answer must not depend on the clock.
DraftCosts Scheduler::draft_costs(int answers, bool with_model) const {
  const Capacity::Drafts& drafts = decode_.worker->capacity().drafts;
  if (drafters_.as_if_free) return {[](int /*tokens*/) { return 1.0; }, 0, drafts.step_tokens};
  const bool timed = (drafts.exact || answers > 1) && step_times_.ms(1) > 0;
  DraftCosts costs = {[this, timed](int tokens) {
                        return timed ? step_times_.ms(tokens) : step_times_.expected(tokens);
                      },
                      0, drafts.step_tokens};
  if (with_model) {
    costs.round = timed && round_times_.ms(answers) > 0
                      ? round_times_.ms(answers)
                      : drafters_.model->round_cost() * costs.step(answers);
  }
  return costs;
}

// The guesses that cost nothing to make, unless the model's are likelier.
Draft Scheduler::guesses_at_hand(const Job& job) const {
  const Drafting& state = job.drafting;
  const int most = longest_draft(job);
  Draft draft = state.lookup.guess(job.tokens, most);
  if (!state.forced.empty() && (draft.empty() || draft.front().token != state.forced.front())) {
    draft.clear();
    for (const Token& token : state.forced)
      draft.push_back(
          {token, &token == &state.forced.back() ? Ground::kLastForced : Ground::kForced});
    draft.resize(std::min<int>(draft.size(), most));
  }
  const Acceptance& acceptance = state.acceptance;
  if (drafters_.model && !draft.empty() &&
      acceptance.chance(draft.front().ground) < acceptance.chance(Ground::kAnyModel)) {
    return {};
  }
  return draft;
}

// Learns from the token that has just been added, whether or not a draft had it.
void Scheduler::follow_token(Job& job, std::span<const float> hidden) const {
  if (!may_draft(job)) return;
  Drafting& state = job.drafting;
  state.acceptance.age();
  if (drafters_.lookup) {
    for (const Guess guess : state.lookup.guess(std::span(job.tokens).first(job.known() - 1), 1))
      state.acceptance.observe(guess.ground, guess.token == job.tokens.back());
    state.lookup.follow(job.tokens);
  }
  if (state.hidden.size() >= kMostUnreadHidden * hidden.size())
    state.hidden.erase(state.hidden.begin(), state.hidden.begin() + std::ssize(hidden));
  state.hidden.insert(state.hidden.end(), hidden.begin(), hidden.end());
}

// After a step's tokens, and any edits that follow from them, have come.
void Scheduler::consider_draft(Job& job) {
  Drafting& state = job.drafting;
  state.is_ready = false;
  if (state.due_at == job.known()) return;
  const bool has_waited = std::exchange(state.due_at, 0) > 0 || job.editor->follows_answer();
  if (!may_draft(job)) return;

  std::vector<float> chances = state.acceptance.chances(guesses_at_hand(job));
  const bool with_model = chances.empty() && drafters_.model;
  if (with_model) chances.assign(longest_draft(job), state.acceptance.chance(Ground::kAnyModel));
  if (chances.empty()) return;
  // As if every answer had such guesses. Their real lengths are chosen together.
  const int answers = std::max<int>(
      std::ranges::count_if(active_, [](const auto& one) { return one.second.has_answered(); }), 1);
  const DraftCosts all = draft_costs(answers, with_model);
  const DraftCosts each = {[&](int tokens) { return all.step(answers * tokens); }, all.round,
                           all.most_tokens / answers};
  if (choose_lengths({&chances, 1}, each).each.front() > 0)
    state.due_at = job.known() + (has_waited ? 0 : 1);
}

// While any answer waits for its token, all do. Otherwise it would miss every other step.
bool Scheduler::drafts_are_ready() {
  if (awaits_drafts_) return false;
  if (std::ranges::none_of(active_, [](const auto& one) { return one.second.drafting.due_at > 0; }))
    return true;
  std::vector<std::pair<SeqId, Job*>> answers;
  for (auto& [seq, job] : active_) {
    if (!job.has_answered() || !job.is_answering() || job.awaits_edits) continue;
    if (job.submitted >= job.known()) return false;
    answers.emplace_back(seq, &job);
  }

  const auto proposals = std::make_shared<std::vector<Proposal>>();
  std::vector<std::pair<SeqId, Job*>> for_model;
  for (const auto& [seq, job] : answers) {
    Drafting& state = job->drafting;
    if (state.due_at != job->known() || std::exchange(state.is_ready, true)) continue;
    state.draft.clear();
    Proposal& one = proposals->emplace_back(Proposal{seq, guesses_at_hand(*job)});
    one.eos = job->request.eos;
    one.first_edits.allowed = job->edits.allowed;
    if (job->editor->follows_answer()) one.editor = job->editor->fork();
    if (one.draft.empty() && drafters_.model && longest_draft(*job) > 0)
      for_model.emplace_back(seq, job);
  }
  if (proposals->empty()) return true;
  const auto count = static_cast<int>(answers.size());
  std::vector<DraftRequest> requests = draft_requests(for_model, count);
  if (requests.empty() && std::ranges::none_of(*proposals, [](const Proposal& one) {
        return one.editor.has_value();
      })) {
    take_drafts(*proposals, complete(*proposals, {}), count);
    return true;
  }

  try {
    background_.run([this, proposals, count, asked = std::move(requests)] {
      inbox_.push([this, proposals, count, made = complete(*proposals, asked)] {
        awaits_drafts_ = false;
        take_drafts(*proposals, made, count);
      });
    });
    awaits_drafts_ = true;
  } catch (const std::system_error&) {
    return true;  // without a thread, the step goes without drafts
  }
  return false;
}

std::vector<DraftRequest> Scheduler::draft_requests(std::span<const std::pair<SeqId, Job*>> jobs,
                                                    int answers) const {
  if (jobs.empty()) return {};
  std::vector<std::vector<float>> chances(answers);
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const Job& job = *jobs[i].second;
    chances[i].assign(longest_draft(job), job.drafting.acceptance.chance(Ground::kAnyModel));
  }
  const DraftCosts costs = draft_costs(answers, true);
  const DraftLengths plan = choose_lengths(chances, costs);
  // A guess must bring as many tokens as the rest of the step does in the same time.
  const int tokens = std::reduce(plan.each.begin(), plan.each.end(), answers);
  const double guess_cost = costs.round / static_cast<double>(jobs.size()) +
                            std::max(costs.step(tokens + 2) - costs.step(tokens), 0.0) / 2;

  std::vector<DraftRequest> requests;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    if (plan.each[i] == 0) continue;
    Job& job = *jobs[i].second;
    requests.push_back({jobs[i].first, job.tokens, std::exchange(job.drafting.hidden, {}),
                        job.request.cache_salt, job.request.sampling,
                        std::min(longest_draft(job), 2 * plan.each[i] + 2),
                        static_cast<float>(plan.rate * guess_cost), job.drafting.acceptance});
  }
  return requests;
}

// On any thread.
Scheduler::Drafted Scheduler::complete(std::span<Proposal> proposals,
                                       std::span<const DraftRequest> requests) const {
  Drafted result;
  try {
    const auto began = Clock::now();
    std::vector<Draft> drafts =
        requests.empty() ? std::vector<Draft>() : drafters_.model->propose(requests);
    std::size_t rounds = 0;
    for (std::size_t i = 0; i < requests.size(); ++i) {
      rounds = std::max(rounds, drafts.at(i).size());
      drafts[i].resize(std::min<int>(drafts[i].size(), requests[i].most));
      std::ranges::find(proposals, requests[i].seq, &Proposal::seq)->draft = std::move(drafts[i]);
    }
    if (rounds > 0)
      result.round_ms = milliseconds(Clock::now() - began) / static_cast<double>(rounds);
    for (Proposal& one : proposals)
      one.edits = fit_to_answer(one.draft, one.eos, one.first_edits, one.editor);
  } catch (const std::exception& error) {
    result.error = error.what();
  }
  return result;
}

void Scheduler::take_drafts(std::span<Proposal> proposals, const Drafted& made, int answers) {
  if (made.round_ms > 0) round_times_.add(answers, made.round_ms);
  std::vector<Job*> jobs;
  std::vector<std::vector<float>> chances;
  for (Proposal& one : proposals) {
    Job* job = find(one.seq);
    if (job && !made.error.empty()) stop_drafting(*job, made.error);
    if (!job || !made.error.empty()) continue;
    jobs.push_back(job);
    chances.push_back(job->drafting.acceptance.chances(one.draft));
    job->drafting.draft = std::move(one.draft);
    job->drafting.edits = std::move(one.edits);
  }
  chances.resize(answers);
  const DraftLengths lengths = choose_lengths(chances, draft_costs(answers, false));
  for (std::size_t i = 0; i < jobs.size(); ++i) jobs[i]->drafting.length = lengths.each[i];
}

void Scheduler::stop_drafting(Job& job, const std::string& reason) {
  job.drafting = {.has_failed = true};
  job.outcome.notes.push_back(
      fmt::format("drafting failed ({}), so the answer went on without it", reason));
}

// Returns how many of the item's outputs hold: up to the first that is not the guess after it.
int Scheduler::check_draft(const Sent& sent, Job& job, std::span<const Token> sampled) {
  Drafting& state = job.drafting;
  // Guesses that were left out for their cost can be judged too.
  const Draft draft = std::exchange(state.draft, {});
  int kept = 0;
  for (int i = 0; i < std::min(std::ssize(draft), std::ssize(sampled)); ++i) {
    const bool right = draft[i].token == sampled[i];
    if (draft[i].ground >= Ground::kModel) state.acceptance.observe(draft[i].ground, right);
    if (!right) break;
    kept = std::min(i + 1, sent.draft);
  }
  if (sent.draft == 0) return static_cast<int>(sampled.size());

  job.outcome.drafted += sent.draft;
  job.outcome.accepted += kept;
  const int begin = sent.piece.tokens.begin;
  job.submitted = begin + 1 + kept;
  if (const int last = round_up(begin + 1, kAnswerCheckpointStride); last < job.submitted)
    roll_checkpoints(sent.seq, job, last);
  decode_.worker->truncate(sent.seq, job.submitted);
  return 1 + kept;
}

// Whatever went wrong, the step without its draft will tell whether the answer can go on.
void Scheduler::on_draft_fault(const Sent& sent, const ItemResult& result) {
  Job& job = active_.at(sent.seq);
  if (result.status == ItemResult::Status::kOutOfMemory) {
    job.drafting = {.has_failed = true};
    job.submitted = job.confirmed;
  } else {
    stop_drafting(retry(sent.seq), result.error);
  }
}

}  // namespace pd
