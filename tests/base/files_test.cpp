#include "base/files.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "support/support.h"

namespace pd {
namespace {

using namespace std::string_literals;
using testing::HasSubstr;

TEST(Files, ReadsTextHoweverItWasSaved) {
  const test::TempDir dir;
  for (const std::string& saved :
       {"é🦉\n"s, "é🦉\r\n"s, "\xEF\xBB\xBFé🦉\r\n"s, "\xFF\xFE\xE9\0\x3E\xD8\x89\xDD\r\0\n\0"s,
        "\xFE\xFF\0\xE9\xD8\x3E\xDD\x89\0\n"s}) {
    EXPECT_EQ(read_text_file(dir.write("a.txt", saved)), "é🦉\n");
  }
}

TEST(Files, NamesWhatIsWrong) {
  const test::TempDir dir;
  const auto error = [&](const std::string& bytes) {
    return test::error_of([&] { read_json_object(dir.write("a.json", bytes)); });
  };
  EXPECT_THAT(error("caf\xE9"), HasSubstr("not valid UTF-8 at byte 3"));
  EXPECT_THAT(error("\xFF\xFE\x3E\xD8"), HasSubstr("inside a UTF-16 character"));
  EXPECT_THAT(error("version https://git-lfs.github.com/spec/v1\n"), HasSubstr("git lfs pull"));
  EXPECT_THAT(error("{\n\"a\": "), HasSubstr("line 2"));
  EXPECT_THAT(error("[]"), HasSubstr("JSON object"));
  EXPECT_THAT(error(std::string(100000, '[')), HasSubstr("128 levels"));
  EXPECT_THAT(test::error_of([&] { read_file(dir.path()); }), HasSubstr("directory"));
  EXPECT_THAT(test::error_of([&] { read_file(dir.path() / "b"); }), HasSubstr("No such file"));
}

TEST(Files, BracketsInStringsAreNotNesting) {
  const std::string brackets(500, '[');
  EXPECT_EQ(parse_json("\"\\\"" + brackets + "\"", "text"), "\"" + brackets);
}

}  // namespace
}  // namespace pd
