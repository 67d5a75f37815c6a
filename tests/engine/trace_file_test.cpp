#include "engine/trace_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <future>

#include "base/files.h"
#include "engine/trace_log.h"
#include "support/support.h"

namespace pd {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::HasSubstr;

// As every release has written it.
constexpr std::string_view kTrace = R"({"displayTimeUnit":"ms","traceEvents":[1],"version":1})";

class TraceFile : public testing::Test {
 protected:
  std::string refusal(const fs::path& target) const {
    const std::string early = test::error_of([&] { check_trace_file(target); });
    EXPECT_EQ(test::error_of([&] { write_trace_file(target, "[1]"); }), early);
    return early;
  }

  test::TempDir dir;
  fs::path path = dir.path() / "trace.json";
};

TEST_F(TraceFile, TakesANewFileAnEmptyOneOrAnEarlierTrace) {
  write_trace_file(path, "[0, 0]");
  write_trace_file(path, "[1]");
  EXPECT_EQ(read_file(path), kTrace);
  write_trace_file(dir.write("trace.json", ""), "[1]");
  EXPECT_EQ(read_file(path), kTrace);
}

TEST_F(TraceFile, RefusesAnythingElse) {
  fs::create_symlink("trace.json", dir.path() / "link");
  for (const std::string& mine :
       {std::string("notes"), std::string(R"({"displayTimeUnit":"ms","traceEvents":[]})"),
        std::string(kTrace) + "\nand my notes on it"}) {
    dir.write("trace.json", mine);
    EXPECT_THAT(refusal(path), HasSubstr("is not a trace of ours"));
    EXPECT_THAT(refusal(dir.path() / "link"), HasSubstr("is not a trace of ours"));
    EXPECT_EQ(read_file(path), mine);
  }
  EXPECT_THAT(refusal(dir.path()), HasSubstr("it is a folder"));
  EXPECT_THAT(refusal(dir.path() / "no" / "trace"), HasSubstr("No such file"));
  fs::create_symlink("loop", dir.path() / "loop");
  EXPECT_THAT(refusal(dir.path() / "loop"), HasSubstr("cannot write the trace"));
}

TEST_F(TraceFile, SparesAFileThatAppearsMeanwhile) {
  std::vector<std::string> warnings;
  {
    TraceLog log(path, [&](const std::string& line) { warnings.push_back(line); });
    log.add({});
    dir.write("trace.json", "mine");
  }
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("is not a trace of ours")));
  EXPECT_EQ(read_file(path), "mine");
}

TEST_F(TraceFile, WritesThroughLinks) {
  fs::create_symlink("trace.json", dir.path() / "near");
  fs::create_symlink(dir.path() / "near", dir.path() / "far");
  for (const char* events : {"[0]", "[1]"}) write_trace_file(dir.path() / "far", events);
  EXPECT_TRUE(fs::is_symlink(dir.path() / "far") && fs::is_symlink(dir.path() / "near"));
  EXPECT_EQ(read_file(path), kTrace);
}

TEST_F(TraceFile, WritesIntoAFifoAndOutlivesItsReader) {
  ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
  check_trace_file(path);  // which must not wait for a reader
  auto read = std::async(std::launch::async, [&] { return read_file(path); });
  write_trace_file(path, "[1]");
  EXPECT_EQ(read.get(), kTrace);
  EXPECT_TRUE(fs::is_fifo(path));

  const auto left =
      std::async(std::launch::async, [&] { ::close(::open(path.c_str(), O_RDONLY)); });
  EXPECT_THAT(test::error_of([&] { write_trace_file(path, std::string(4 << 20, ' ')); }),
              HasSubstr("Broken pipe"));
  left.wait();
}

TEST_F(TraceFile, FollowsTheAnswerOnStandardOutput) {
  testing::internal::CaptureStdout();  // in a regular file
  std::fputs("Paris.\n", stdout);
  write_trace_file("/dev/fd/1", "[1]");
  EXPECT_EQ(testing::internal::GetCapturedStdout(), "Paris.\n" + std::string(kTrace));
}

}  // namespace
}  // namespace pd
