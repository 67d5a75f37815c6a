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

TEST(Files, TellsWhatIsNotText) {
  const auto error = [](const std::string& bytes) {
    return test::error_of([&] { decode_text(bytes, "it"); });
  };
  // UTF-16 without a BOM, either way round, UTF-32 with one, and a PNG image.
  for (const std::string& bytes :
       {"H\0i\0"s, "\0H\0\xE9"s, "\xFF\xFE\0\0H\0\0\0"s, "\x89PNG\r\n\x1A\n\0\0\0\rIHDR"s}) {
    EXPECT_THAT(error(bytes), HasSubstr("it is not text, as it has NUL bytes"));
  }
  EXPECT_THAT(error("%PDF-1.7\n%\xE2\xE3\xCF\xD3\n"), HasSubstr("it is a PDF, not text"));
  EXPECT_THAT(error("\xFD\x01\x02"), HasSubstr("it is binary data, not text"));
  EXPECT_EQ(decode_text("\x1B[1m\x01\f", "a log"), "\x1B[1m\x01\f");
}

TEST(Files, BracketsInStringsAreNotNesting) {
  const std::string brackets(500, '[');
  EXPECT_EQ(parse_json("\"\\\"" + brackets + "\"", "text"), "\"" + brackets);
}

}  // namespace
}  // namespace pd
