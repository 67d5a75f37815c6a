// Prompts on the disk. Each scheduler stands for a process, and every answer must be a fresh run's.

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <future>
#include <random>

#include "base/files.h"
#include "scheduler/hash_runner.h"
#include "scheduler/saved/chain.h"
#include "support/answers.h"
#include "support/models.h"
#include "support/mutator.h"
#include "support/support.h"

namespace pd::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::IsEmpty;
using Tokens = std::vector<Token>;

ModelSpec spec_to_save(const std::string& name) {
  if (name == "dense") return hash_spec({0, 0, 0});
  if (name == "hybrid") return hash_spec({kRecurrent, 0, kRecurrent, 0});
  if (name == "both") return hash_spec({30, kRecurrent, 0, 100});
  ModelSpec spec = hash_spec({20, 0, 20, 100, 200});
  spec.attention(3).kv_from = 0;
  return spec;
}

Tokens operator+(Tokens start, const Tokens& more) {
  start.insert(start.end(), more.begin(), more.end());
  return start;
}

void overwrite(const fs::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

class Saved : public testing::TestWithParam<const char*> {
 protected:
  Saved() {
    options.warn = [this](const std::string& line) { warnings.push(line); };
  }

  Scheduler process(const SchedulerLimits& limits = {}, std::vector<int> readers = {0}) {
    std::vector<std::unique_ptr<Worker>> workers;
    std::vector<planner::Planner::Member> members;
    for (HashDevice* device : {&decode, &prefill}) {
      const char* name = device == &decode ? "decode" : "prefill";
      workers.push_back(std::make_unique<Worker>(
          name, [&] { return std::make_unique<HashRunner>(spec, *device); }));
      members.push_back({name, workers.back()->capacity(), 1});
    }
    return {std::move(workers),
            {spec, std::move(members), std::move(readers)},
            limits,
            [] {},
            {},
            options};
  }

  Tokens fresh(const Request& request) const { return fresh_answer(spec, request); }

  static Request request_of(Tokens prompt) {
    return {.prompt = std::move(prompt), .max_tokens = 3, .keep_kv = true};
  }

  // These two say how many tokens were not computed.
  int ask(Scheduler& scheduler, const Request& request) const {
    const Collected answer = collect(scheduler.submit(request));
    EXPECT_EQ(answer.ids(), fresh(request)) << answer.outcome.error;
    return answer.outcome.cached_tokens();
  }
  int run(const Request& request) {
    Scheduler scheduler = process();
    return ask(scheduler, request);
  }
  int run(Tokens prompt) { return run(request_of(std::move(prompt))); }

  Tokens text(std::uint64_t seed, int count) const {
    return random_tokens(seed, count, spec.vocab);
  }

  std::vector<fs::path> files(const std::string& extension = ".kv") const {
    std::vector<fs::path> all = entries_of(folder);
    std::erase_if(all, [&](const fs::path& path) { return path.extension() != extension; });
    std::ranges::sort(all);
    return all;
  }

  std::size_t bytes_on_disk() const {
    std::size_t total = 0;
    for (const fs::path& path : entries_of(folder)) total += fs::file_size(path);
    return total;
  }

  std::vector<std::string> warned() {
    std::vector<std::string> lines;
    while (const auto line = warnings.pop_within({})) lines.push_back(*line);
    return lines;
  }

  // Prompts that share starts, several at a time, and some of them cancelled.
  int converse(Scheduler& scheduler, std::mt19937& random, int rounds) const {
    int cached = 0;
    while (rounds-- > 0) {
      std::vector<std::pair<Request, Scheduler::Events>> running;
      for (unsigned left = 1 + random() % 3; left > 0; --left) {
        Tokens prompt = text(random() % 2, 700);
        const int shared = 100 * static_cast<int>(1 + random() % 7);
        prompt.resize(shared);
        Request request = request_of(prompt + text(random() % 4, 1 + random() % 150));
        request.max_tokens = 1 + static_cast<int>(random() % 40);
        for (Token token = 0; token < 25; ++token) request.eos.push_back(token);
        if (random() % 2 == 0) request.checkpoint_hints = {shared};
        running.emplace_back(request, scheduler.submit(request));
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 300));
        if (random() % 6 == 0) scheduler.cancel(running.back().second);
      }
      for (const auto& [request, events] : running) {
        const Collected answer = collect(events);
        Tokens expected = fresh(request);
        if (answer.outcome.finish == Finish::kCancelled) expected.resize(answer.tokens.size());
        EXPECT_EQ(answer.ids(), expected) << answer.outcome.error;
        cached += answer.outcome.cached_tokens();
      }
    }
    return cached;
  }

  const ModelSpec spec = spec_to_save(GetParam());
  const Retention retention{spec};
  TempDir dir;
  const fs::path folder = dir.path() / "a/b" / saved::Folder::kName;
  saved::Options options = {.folder = dir.path() / "a/b", .identity = "model", .piece_bytes = 8192};
  Channel<std::string> warnings;
  HashDevice decode, prefill;
};

TEST_P(Saved, APromptOutlastsItsProcess) {
  EXPECT_EQ(run(text(1, 3000)), 0);
  Scheduler scheduler = process();
  EXPECT_GE(ask(scheduler, request_of(text(1, 3000))), 3000 - 16);
  EXPECT_LE(scheduler.load().computed_tokens, 16 + 3);
  EXPECT_THAT(warned(), IsEmpty());
}

TEST_P(Saved, APromptThatSharesOnlyTheStartGainsToo) {
  Request first = request_of(text(1, 2500) + text(2, 400));
  first.checkpoint_hints = {2500};
  run(first);
  EXPECT_GE(run(text(1, 2500) + text(3, 90)), 2500);

  // With no hint, the question's length is guessed. Then the second prompt shows where it starts.
  run(text(4, 2500) + text(2, 200));
  EXPECT_GE(run(text(4, 2500) + text(3, 700)), 2700 - 512);
  EXPECT_GE(run(text(4, 2500) + text(5, 700)), 2500);
}

TEST_P(Saved, AnAnswerThatEndsWithItsProcessLeavesItsPrompt) {
  Request request = request_of(text(1, 1000));
  request.eos = {fresh(request).back()};
  request.max_tokens = 100;
  run(request);
  EXPECT_GE(run(request), 1000 - 16);
}

TEST_P(Saved, TheDiskAddsToWhatIsInMemory) {
  Request longer = request_of(text(1, 3000));
  run(longer);
  Scheduler scheduler = process();
  ask(scheduler, request_of(text(1, 700)));
  EXPECT_GE(ask(scheduler, longer), 3000 - 16);
}

TEST_P(Saved, ChoicesReadTheirPromptOnceOrNotAtAll) {
  for (const int computed : {3000, 0}) {
    Scheduler scheduler = process();
    std::vector<Scheduler::Events> running(4);
    for (Scheduler::Events& events : running) events = scheduler.submit(request_of(text(1, 3000)));
    for (const Scheduler::Events& events : running) collect(events);
    EXPECT_LE(scheduler.load().computed_tokens, computed + 4 * kPageTokens);
  }
}

TEST_P(Saved, AGrowingConversationWritesEachPositionOnce) {
  Tokens prompt = text(1, 2000);
  std::map<fs::path, ino_t> written;
  for (int turn = 0; turn < 8; ++turn) {
    const int before = turn == 0 ? 0 : static_cast<int>(prompt.size());
    prompt = prompt + fresh(request_of(prompt)) + text(turn + 2, 100);
    EXPECT_GE(run(prompt), before - 16);
    for (const fs::path& path : files()) {
      struct stat status = {};
      ASSERT_EQ(::stat(path.c_str(), &status), 0);
      EXPECT_EQ(written.try_emplace(path, status.st_ino).first->second, status.st_ino);
    }
  }
  int positions = 0;
  for (const std::string& stem : saved::Folder(options.folder, 0).stems())
    positions += saved::PieceName::parse(stem)->tokens.size();
  EXPECT_LE(positions, prompt.size() + 3);
}

TEST_P(Saved, APieceTooLargeToHoldIsWrittenLayerByLayer) {
  options.piece_bytes = 1;
  run(text(1, 1500));
  EXPECT_GE(run(text(1, 1500)), 1500 - saved::kLeastTokens);
  EXPECT_THAT(warned(), IsEmpty());
}

TEST_P(Saved, AnotherModelOrSaltSharesNothing) {
  Request request = request_of(text(1, 600));
  run(request);
  request.cache_salt = "theirs";
  EXPECT_EQ(run(request), 0);
  EXPECT_GT(run(request), 0);
  options.identity = "fine-tune";
  EXPECT_EQ(run(request), 0);
}

TEST_P(Saved, ARequestThatKeepsNoKvLeavesNoFile) {
  run({.prompt = text(1, 600), .max_tokens = 1});
  EXPECT_THAT(files(), IsEmpty());
}

TEST_P(Saved, ADamagedFileIsReadAgainAndReplaced) {
  const Tokens prompt = text(1, 1100);
  Mutator mutator;
  int noticed = 0;
  for (int round = 0; round < 40; ++round) {
    fs::remove_all(folder);
    run(prompt);
    const fs::path victim = files()[mutator.below(files().size())];
    const std::string sound = read_file(victim);
    overwrite(victim, round == 0 ? "" : round == 1 ? sound + "more" : mutator.bytes(sound));
    run(prompt);
    for (const std::string& line : warned()) {
      EXPECT_THAT(line, HasSubstr("damaged"));
      ++noticed;
    }
    EXPECT_GE(run(prompt), 1100 - 16);
    EXPECT_THAT(warned(), IsEmpty());
  }
  EXPECT_GE(noticed, 20);
}

TEST_P(Saved, ASoundFileUnderAnotherNameIsNotBelieved) {
  run(text(1, 600));
  const std::vector<fs::path> theirs = files();
  std::vector<std::string> contents(theirs.size());
  std::ranges::transform(theirs, contents.begin(), read_file);
  for (const bool is_other_salt : {false, true}) {
    fs::remove_all(folder);
    Request request = request_of(text(is_other_salt ? 1 : 2, 600));
    if (is_other_salt) request.cache_salt = "ours";
    run(request);
    ASSERT_EQ(files().size(), contents.size());
    for (std::size_t i = 0; i < contents.size(); ++i) overwrite(files()[i], contents[i]);
    EXPECT_EQ(run(request), 0);
  }
}

TEST_P(Saved, FilesArePrivateAndOneThatOthersCanWriteIsNotBelieved) {
  const mode_t mask = ::umask(0);
  run(text(1, 600));
  ::umask(mask);
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(options.folder).permissions(), fs::perms::owner_all);
  for (const fs::path& path : files()) {
    EXPECT_EQ(fs::status(path).permissions(), fs::perms::owner_read | fs::perms::owner_write);
    fs::permissions(path, fs::perms::others_write, fs::perm_options::add);
  }
  EXPECT_EQ(run(text(1, 600)), 0);
  EXPECT_GT(run(text(1, 600)), 0);

  fs::permissions(folder, fs::perms::group_all, fs::perm_options::add);
  EXPECT_EQ(run(text(1, 600)), 0);
  EXPECT_THAT(warned(), testing::Contains(HasSubstr("open to other users")));
}

TEST_P(Saved, TheLeastRecentlyUsedGoAndOthersFilesStay) {
  run(text(1, 1000));
  const std::size_t one = bytes_on_disk();
  const std::string name = files().front().filename();
  const std::vector<fs::path> others = {folder / "notes.txt", folder / (name + ".bak"),
                                        folder / ("1" + name), folder / "a.b.part",
                                        options.folder / name};
  for (const fs::path& path : others) overwrite(path, "");

  options.limit = 5 * one / 2;
  for (int seed = 2; seed < 8; ++seed) {
    run(text(seed, 1000));
    EXPECT_LE(bytes_on_disk(), options.limit);
    EXPECT_GE(run(text(1, 1000)), 1000 - 16);
  }
  EXPECT_EQ(run(text(2, 1000)), 0);
  EXPECT_THAT(warned(), IsEmpty());

  options.limit = 0;
  run(text(2, 1000));
  EXPECT_EQ(bytes_on_disk(), 0);
  for (const fs::path& path : others) EXPECT_TRUE(fs::exists(path)) << path;
}

TEST_P(Saved, APromptLargerThanTheFolderKeepsItsStart) {
  run(text(1, 3000));
  options.limit = bytes_on_disk() / 2;
  fs::remove_all(folder);
  run(text(1, 3000));
  EXPECT_LE(bytes_on_disk(), options.limit);
  EXPECT_THAT(warned(), testing::ElementsAre(HasSubstr("--cache-dir-size")));
  EXPECT_GE(run(text(1, 3000)), 1024);
}

// A limit on a file's size is the one way to fail a write that needs no privilege.
TEST_P(Saved, AFullDiskCostsOneWarning) {
  rlimit usual = {};
  ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit full = {1000, usual.rlim_max};
  options.piece_bytes = 1;  // so that a file fails half way
  {
    const std::shared_ptr<void> undo(nullptr, [&](void*) { ::setrlimit(RLIMIT_FSIZE, &usual); });
    ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &full), 0);
    Scheduler scheduler = process();
    for (int seed = 1; seed < 4; ++seed) ask(scheduler, request_of(text(seed, 90)));
  }
  EXPECT_THAT(warned(), testing::ElementsAre(HasSubstr("cannot save a prompt")));
  EXPECT_THAT(entries_of(folder), IsEmpty());
  EXPECT_EQ(run(text(1, 90)), 0);
  EXPECT_GT(run(text(1, 90)), 0);
}

TEST_P(Saved, AKilledWritersFileIsClearedAndALiveOnesIsNot) {
  const std::array<std::span<const std::byte>, 1> half = {std::as_bytes(std::span("half of it"))};
  saved::Folder ours(options.folder, options.limit);
  const pid_t child = ::fork();
  if (child == 0) {
    saved::Folder::Writer writer(ours);
    writer.append(half);
    ::raise(SIGKILL);
  }
  ASSERT_EQ(::waitpid(child, nullptr, 0), child);
  const std::vector<fs::path> left = files(".part");
  ASSERT_EQ(left.size(), 1);

  saved::Folder::Writer alive(ours);
  alive.append(half);
  EXPECT_EQ(run(text(1, 600)), 0);
  EXPECT_THAT(files(".part"), testing::ElementsAre(testing::Ne(left.front())));
}

TEST_P(Saved, AProcessThatIsKilledAtAnyTimeLeavesNothingWrong) {
  std::mt19937 random(1);
  options.piece_bytes = 1;
  for (int round = 0; round < 6; ++round) {
    fs::remove_all(folder);
    const pid_t child = ::fork();
    if (child == 0) {
      Scheduler scheduler = process();
      for (int seed = 0;; ++seed) collect(scheduler.submit(request_of(text(seed, 1500))));
    }
    const auto deadline = Clock::now() + std::chrono::seconds(30);
    while (files().size() <= round && Clock::now() < deadline) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
    ::kill(child, SIGKILL);
    ASSERT_EQ(::waitpid(child, nullptr, 0), child);
    ASSERT_THAT(files(), testing::Not(IsEmpty()));
    for (int seed = 0; seed < 3; ++seed) run(text(seed, 1500));
    EXPECT_THAT(files(".part"), IsEmpty());
  }
  EXPECT_THAT(warned(), IsEmpty());
}

// Locks belong to descriptors, so these two meet as processes would.
TEST_P(Saved, TwoProcessesShareAFolderThatIsTooSmall) {
  options.limit = 60'000;
  const auto work = [&](unsigned seed) {
    std::mt19937 random(seed);
    int cached = 0;
    for (int restart = 0; restart < 15; ++restart) {
      Scheduler scheduler = process();
      cached += converse(scheduler, random, 1);
    }
    return cached;
  };
  std::future<int> other = std::async(std::launch::async, work, 1);
  EXPECT_GT(work(2) + other.get(), 0);
  EXPECT_LE(bytes_on_disk(), options.limit);
  EXPECT_THAT(warned(), testing::Each(HasSubstr("--cache-dir-size")));
}

TEST_P(Saved, WhatIsCachedMakesWayForASavedPrompt) {
  run(text(1, 3000));
  decode.kv_bytes = retention.bytes({3000}, 0, kPageTokens) * 3 / 2 + 3 * retention.state_bytes();
  Scheduler scheduler = process({.cache_bytes = decode.kv_bytes});
  ask(scheduler, request_of(text(2, 2500)));
  EXPECT_GE(ask(scheduler, request_of(text(1, 3000))), 3000 - 16);
}

// With every kind of plan, tight memory, small caches and small folders.
TEST_P(Saved, EveryAnswerIsThatOfAFreshRun) {
  const std::vector<std::vector<int>> readers = {{0}, {1}, {1, 0}, {0, 1}};
  const std::size_t one = retention.bytes({896}) + retention.lag_bytes(896, 5 * kPageTokens);
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  int cached = 0;
  for (unsigned restart = 0; restart < 40; ++restart) {
    SCOPED_TRACE(restart);
    decode.kv_bytes = one + random() % (restart % 3 == 0 ? one : 10 * one);
    decode.step_tokens = 8 + static_cast<int>(random() % 100);
    options.limit = 50'000 + random() % 500'000;
    const std::size_t cache_bytes = restart % 5 == 0 ? 0 : random() % (8 * one);
    {
      Scheduler scheduler =
          process({.parallel = 1 + static_cast<int>(random() % 3), .cache_bytes = cache_bytes},
                  readers[restart % readers.size()]);
      cached += converse(scheduler, random, 4);
    }
    EXPECT_LE(decode.bytes_left_held, cache_bytes);
  }
  EXPECT_GT(cached, 40 * 4 * 100);
  EXPECT_THAT(warned(), testing::Each(HasSubstr("--cache-dir-size")));
}

INSTANTIATE_TEST_SUITE_P(All, Saved, testing::Values("dense", "hybrid", "windows", "both"),
                         [](const auto& test) { return std::string(test.param); });

}  // namespace
}  // namespace pd::test
