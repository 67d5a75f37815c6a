#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace pd::test {

// A fresh folder, removed at the end. Its name has a space and an accent, as users' do.
class TempDir {
 public:
  TempDir();
  ~TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;

  const std::filesystem::path& path() const { return path_; }
  // Writes a file inside the folder and returns its path.
  std::filesystem::path write(const std::string& name, std::string_view bytes) const;

 private:
  std::filesystem::path path_;
};

// A committed file under tests/, or under $PD_TESTS_DIR when the binaries have been moved.
std::filesystem::path fixture(const std::string& relative);

// The folder of public vocabularies and templates that $PD_TEST_DATA names, if any.
std::optional<std::filesystem::path> public_data();

// The message of the pd::Error that `action` throws. Fails the test unless it is one line.
std::string error_of(const std::function<void()>& action);

}  // namespace pd::test
