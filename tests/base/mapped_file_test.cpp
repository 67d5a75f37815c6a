#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "support/support.h"

namespace pd {
namespace {

namespace fs = std::filesystem;

class Mapping : public testing::Test {
 protected:
  static constexpr std::size_t kSize = 3 << 20;

  // Older kernels stamp files by a clock that ticks every few milliseconds.
  Mapping() { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }

  void expect_changed(const MappedFile& file) const {
    EXPECT_THAT(test::error_of([&] { file.check(); }),
                testing::StartsWith(path.string() + " was changed"));
  }
  static bool is_all(const MappedFile& file, char letter) {
    return file.text().find_first_not_of(letter) == std::string_view::npos;
  }

  // Reads past the end of a file that MappedFile knows nothing of.
  void fault_elsewhere() const {
    const fs::path other = dir.write("other", "");
    void* page = ::mmap(nullptr, 1, PROT_READ, MAP_PRIVATE, ::open(other.c_str(), O_RDONLY), 0);
    fs::remove(other);
    ::_exit(*static_cast<volatile char*>(page));
  }

  test::TempDir dir;
  fs::path path = dir.write("weights", std::string(kSize, 'a'));
};

TEST_F(Mapping, OutlastsWhatLeavesTheContentAlone) {
  const MappedFile file(path);
  fs::permissions(path, fs::perms::owner_read);
  file.check();
  fs::create_hard_link(path, dir.path() / "link");
  file.check();
  fs::rename(dir.path() / "link", dir.path() / "moved");
  file.check();
  dir.write("weights", "another file takes the name");
  file.check();
  fs::remove(dir.path() / "moved");
  file.check();
  EXPECT_TRUE(is_all(file, 'a'));
}

TEST_F(Mapping, NoticesOneByteAndNeverForgets) {
  const MappedFile file(path);
  const fs::file_time_type written = fs::last_write_time(path);
  std::fstream(path).seekp(5000).put('b');
  expect_changed(file);
  std::fstream(path).seekp(5000).put('a');
  fs::last_write_time(path, written);
  expect_changed(file);
}

TEST_F(Mapping, NoticesACopyOfTheSameSizeAndDate) {
  const MappedFile file(path);
  const fs::file_time_type written = fs::last_write_time(path);
  std::ofstream(path) << std::string(kSize - 20'000, 'a') << std::string(20'000, 'b');
  fs::last_write_time(path, written);
  expect_changed(file);
}

TEST_F(Mapping, SurvivesTruncationEvenIfItIsUndone) {
  const MappedFile bystander(dir.write("bystander", "bbb"));
  const MappedFile file(path);
  const fs::file_time_type written = fs::last_write_time(path);
  fs::resize_file(path, 0);
  EXPECT_TRUE(is_all(file, '\0'));
  std::ofstream(path) << std::string(kSize, 'a');
  fs::last_write_time(path, written);
  expect_changed(file);
  bystander.check();
  EXPECT_TRUE(is_all(bystander, 'b'));
}

TEST_F(Mapping, PassesOtherBusErrorsOn) {
  const auto with_handler = [&](void (*handler)(int), bool sent) {
    std::signal(SIGBUS, handler);
    const MappedFile file(path);
    if (!sent) fault_elsewhere();
    std::raise(SIGBUS);
    ::_exit(9);
  };
  for (const bool sent : {false, true}) {
    EXPECT_EXIT(with_handler(SIG_DFL, sent), testing::KilledBySignal(SIGBUS), "");
    EXPECT_EXIT(with_handler([](int) { ::_exit(7); }, sent), testing::ExitedWithCode(7), "");
  }
  EXPECT_EXIT(with_handler(SIG_IGN, true), testing::ExitedWithCode(9), "");
}

TEST_F(Mapping, LeavesNoHandlerBehind) {
  const auto handler = [] {
    struct sigaction current = {};
    ::sigaction(SIGBUS, nullptr, &current);
    return current.sa_handler;
  };
  const auto before = handler();
  {
    const MappedFile file(path);
    EXPECT_NE(handler(), before);
  }
  EXPECT_EQ(handler(), before);
}

TEST(StandIn, IsItsHeadAndThenZeros) {
  const MappedFile file("far away", "head", 1 << 30);
  file.release(file.bytes().first(4));
  EXPECT_EQ(file.text().substr(0, 5), std::string("head\0", 5));
  EXPECT_EQ(file.text().size(), 1 << 30);
  EXPECT_EQ(file.text().back(), '\0');
}

}  // namespace
}  // namespace pd
