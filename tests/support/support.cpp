#include "support/support.h"

#include <unistd.h>

#include <cstdlib>

#include "base/error.h"
#include "base/files.h"
#include "base/system.h"

namespace pd::test {

TempDir::TempDir() {
  std::string name = std::filesystem::temp_directory_path() / "pd café XXXXXX";
  if (!::mkdtemp(name.data())) fail("cannot create {}", name);
  path_ = name;
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TempDir::write(const std::string& name, std::string_view bytes) const {
  std::filesystem::path file = path_ / name;
  std::filesystem::create_directories(file.parent_path());
  write_file(file, bytes);
  return file;
}

std::filesystem::path fixture(const std::string& relative) {
  const std::string moved = environment("PD_TESTS_DIR");
  return std::filesystem::path(moved.empty() ? PD_TESTS_DIR : moved) / relative;
}

std::optional<std::filesystem::path> public_data() {
  std::string folder = environment("PD_TEST_DATA");
  if (folder.empty()) return std::nullopt;
  return folder;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_THAT(error.what(), testing::Not(testing::HasSubstr("\n")));
    return error.what();
  }
  ADD_FAILURE() << "no pd::Error was thrown";
  return "";
}

}  // namespace pd::test
