// Moving the bytes: progress, faults on the way, interruptions and full disks.

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <future>

#include "base/error.h"
#include "base/system.h"
#include "model/hub/hub_fixture.h"

namespace pd::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

struct Interrupt {};

class Download : public HubTest {
 protected:
  void leave_partial(const std::string& bytes) {
    find(ModelFiles::kConfig);
    write_file(partial_blob(kWeights), bytes);
  }

  void expect_whole() {
    EXPECT_THAT(checked_files(find()), Contains(kWeights));
    EXPECT_FALSE(fs::exists(partial_blob(kWeights)));
  }

  void expect_no_weights() {
    EXPECT_FALSE(fs::exists(blob(kWeights)));
    EXPECT_FALSE(fs::is_symlink(snapshot() / kWeights));
  }

  const std::string& weights = model.files[kWeights];
};

TEST_F(Download, ReportsProgressFromWhereItResumes) {
  leave_partial(weights.substr(0, 1234));
  std::vector<std::uint64_t> steps;
  find(ModelFiles::kAll, [&](std::string_view file, std::uint64_t done, std::uint64_t total) {
    EXPECT_EQ(file, kWeights);
    EXPECT_EQ(total, weights.size());
    EXPECT_EQ(fs::exists(snapshot() / kWeights), done == total);
    steps.push_back(done);
  });
  ASSERT_GE(steps.size(), 2);
  EXPECT_EQ(steps.front(), 1234);
  EXPECT_EQ(std::count(steps.begin(), steps.end(), weights.size()), 1);
  EXPECT_TRUE(std::is_sorted(steps.begin(), steps.end()));
  EXPECT_THAT(weight_ranges(), ElementsAre("bytes=1234-"));
  expect_whole();
}

TEST_F(Download, CarriesOnForAsLongAsItGetsFurther) {
  model.faults[kWeights].assign(6, Fault::kCut);
  expect_whole();
  EXPECT_THAT(weight_ranges(), ElementsAre("", "bytes=10000-", "bytes=20000-", "bytes=30000-",
                                           "bytes=40000-", "bytes=50000-", "bytes=60000-"));
}

TEST_F(Download, TriesAFewTimes) {
  model.faults[kWeights].assign(15, Fault::kUnavailable);
  EXPECT_THAT(failure(), HasSubstr("(HTTP 503)"));
  EXPECT_EQ(weight_ranges().size(), 8);
  expect_no_weights();
  expect_whole();
}

TEST_F(Download, WaitsAsLongAsTheHubAsks) {
  settings.warn = [](const std::string& line) { fail("{}", line); };  // which ends the wait
  using Headers = std::map<std::string, std::string>;
  for (const auto& [headers, wait] : std::map<Headers, std::string>{
           {{{"RateLimit", R"("api";r=7;t=290, "resolvers"; r=0; t=55)"}}, "55"},
           {{{"RateLimit", R"("api";r=0;t=55)"}, {"Retry-After", "20"}}, "20"},
           {{{"Date", "Sun, 06 Nov 1994 08:49:37 GMT"},
             {"Retry-After", "Sun, 06 Nov 1994 08:51:37 GMT"}},
            "120"}}) {
    model.limits = {headers};
    EXPECT_EQ(failure(), "the hub is limiting requests (HTTP 429); trying again in " + wait + " s");
  }
  model.limits = {{{"Retry-After", "3600"}}};
  EXPECT_THAT(failure(), HasSubstr("try again in 3600 s"));
  model.limits = {{{"Retry-After", "1"}}, {{"Retry-After", "soon"}}, {{"RateLimit", "t=;;="}}};
  expect_whole();
}

TEST_F(Download, CanBeStoppedWhileItWaits) {
  int calls = 0;
  const auto stop = [&](std::string_view file, std::uint64_t, std::uint64_t) {
    if (file != kWeights) return;
    if (++calls == 2) throw Interrupt();
    model.limits = {{{"Retry-After", "300"}}};
  };
  EXPECT_THROW(find(ModelFiles::kAll, stop), Interrupt);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("trying again in 300 s")));
  EXPECT_THAT(weight_ranges(), ElementsAre(""));
}

TEST_F(Download, TimesOutOnAStallAndResumes) {
  find(ModelFiles::kConfig);
  model.faults[kWeights] = {Fault::kStall};
  settings.stall_timeout = std::chrono::seconds(1);
  const auto start = Clock::now();
  expect_whole();
  EXPECT_LT(Clock::now() - start, std::chrono::seconds(20));
  EXPECT_THAT(weight_ranges(), Contains("bytes=10000-"));
}

TEST_F(Download, StartsAgainIfTheServerCannotResume) {
  model.faults[kWeights] = {Fault::kCut, Fault::kIgnoreRange};
  expect_whole();
  EXPECT_THAT(weight_ranges(), ElementsAre("", "bytes=10000-"));
}

TEST_F(Download, ReplacesASpoiltPartialFile) {
  leave_partial("rubbish");
  expect_whole();
  EXPECT_THAT(weight_ranges(), ElementsAre("bytes=7-", ""));
}

TEST_F(Download, ReplacesAPartialFileThatIsTooLong) {
  leave_partial(weights + "x");
  expect_whole();
  EXPECT_THAT(weight_ranges(), ElementsAre(""));
}

TEST_F(Download, FinishesAPartialFileThatIsWhole) {
  leave_partial(weights);
  expect_whole();
  EXPECT_THAT(weight_ranges(), IsEmpty());
}

TEST_F(Download, ChecksBothKindsOfDigest) {
  for (const std::string name : {"config.json", kWeights}) {
    model.faults[name].assign(2, Fault::kCorrupt);
    EXPECT_THAT(failure(), AllOf(HasSubstr(name), HasSubstr("wrong checksum")));
    EXPECT_FALSE(fs::exists(blob(name)));
    EXPECT_FALSE(fs::is_symlink(snapshot() / name));
  }
  expect_whole();
}

TEST_F(Download, RefusesMoreThanWasAnnounced) {
  model.faults[kWeights] = {Fault::kTooLong};
  EXPECT_THAT(failure(), HasSubstr("too many bytes"));
  expect_no_weights();
}

TEST_F(Download, CanBeStoppedDuringAStallAndThenResumed) {
  model.faults[kWeights] = {Fault::kStall};
  int calls = 0;
  const auto stop = [&](std::string_view, std::uint64_t done, std::uint64_t) {
    if (done == kBytesBeforeFault && ++calls == 2) throw Interrupt();
  };
  EXPECT_THROW(find(ModelFiles::kAll, stop), Interrupt);
  expect_no_weights();
  EXPECT_FALSE(fs::exists(repository() / "refs" / "main"));
  expect_whole();
  EXPECT_THAT(weight_ranges(), ElementsAre("", "bytes=10000-"));
}

// A killed process cleans nothing up, so it leaves the cache as it was at that moment.
TEST_F(Download, NeverLooksWholeBeforeItIs) {
  find(ModelFiles::kTokenizer);
  HubSettings offline = settings;
  offline.offline = true;
  int moments = 0;
  find(ModelFiles::kAll, [&](std::string_view file, std::uint64_t done, std::uint64_t total) {
    if (file == kWeights && done == total) return;
    EXPECT_THAT(error_of([&] { find_model(id, ModelFiles::kAll, offline, {}); }),
                HasSubstr("not wholly in the cache"));
    ++moments;
  });
  EXPECT_GE(moments, 5);
}

TEST_F(Download, ManyAtOnceFetchAFileOnce) {
  model.faults[kWeights] = {Fault::kCut};
  std::vector<std::future<fs::path>> results(4);
  for (auto& result : results) result = std::async(std::launch::async, [&] { return find(); });
  for (auto& result : results) EXPECT_THAT(checked_files(result.get()), Contains(kWeights));
  EXPECT_THAT(weight_ranges(), ElementsAre("", "bytes=10000-"));
}

TEST_F(Download, WaitsForTheHolderOfTheLockAndUsesItsBlob) {
  find(ModelFiles::kConfig);
  const fs::path lock =
      settings.cache / ".locks" / repository().filename() / (server.etag_of(kWeights) + ".lock");
  const int holder = ::open(lock.c_str(), O_RDWR | O_CREAT, 0600);
  ASSERT_EQ(::flock(holder, LOCK_EX), 0);
  int waits = 0;
  find(ModelFiles::kAll, [&](std::string_view, std::uint64_t done, std::uint64_t total) {
    if (done == total || ++waits != 3) return;
    write_file(blob(kWeights), weights);
    ::close(holder);
  });
  EXPECT_EQ(waits, 3);
  EXPECT_THAT(weight_ranges(), IsEmpty());
  expect_whole();
}

TEST_F(Download, RefusesWhatWouldNotFitBeforeFetchingIt) {
  model.size = std::to_string(std::uint64_t{1} << 49);
  EXPECT_THAT(failure(), AllOf(HasSubstr("needs 524288.0 GiB more"), HasSubstr("HF_HUB_CACHE")));
  EXPECT_THAT(weight_ranges(), IsEmpty());
}

TEST_F(Download, ExplainsADiskThatFillsUp) {
  if (!fs::exists("/dev/full")) GTEST_SKIP() << "this system has no /dev/full";
  find(ModelFiles::kConfig);
  fs::create_symlink("/dev/full", partial_blob(kWeights));
  EXPECT_THAT(failure(), AllOf(HasSubstr("No space left"), HasSubstr("free some space")));
  expect_no_weights();
}

TEST_F(Download, ExplainsACacheThatCannotBeWritten) {
  settings.cache = temp.write("a file", "") / "hub";
  EXPECT_THAT(failure(), HasSubstr("set HF_HUB_CACHE to a folder you can write to"));
}

}  // namespace
}  // namespace pd::test
