#include "model/hub/truncation.h"

#include "base/error.h"
#include "base/mapped_file.h"
#include "base/utf8.h"
#include "model/gguf/file.h"
#include "model/safetensors.h"

namespace pd::hub {
namespace {

namespace fs = std::filesystem;

constexpr const char* kEmptyBlob = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391";  // Git's digest

bool leaves_object_open(std::string_view json) {
  if (!json.starts_with('{') || json.find('\0') != json.npos) return false;  // as in UTF-16
  std::int64_t depth = 0;
  bool quoted = false;
  for (std::size_t at = 0; at < json.size(); ++at) {
    const char c = json[at];
    if (c == '"') {
      quoted = !quoted;
    } else if (quoted) {
      at += c == '\\';
    } else {
      depth += (c == '{') - (c == '}');
    }
  }
  return depth > 0;
}

}  // namespace

bool looks_truncated(const fs::path& file) {
  std::error_code ignored;
  if (fs::file_size(file, ignored) == 0) {
    return fs::is_symlink(file, ignored) &&
           fs::read_symlink(file, ignored).filename() != kEmptyBlob;
  }
  try {
    const std::string extension = lower_case(file.extension().string());
    if (extension == ".safetensors")
      open_safetensors(file.parent_path(), {file.filename().string()});
    if (extension == ".gguf") const gguf::File parsed(file);
    return extension == ".json" && leaves_object_open(MappedFile(file).text());
  } catch (const TruncatedError&) {
    return true;
  } catch (const Error&) {
    return false;  // Whoever reads it will say what is wrong.
  }
}

void check_nothing_lost(const fs::path& old, const fs::path& fresh) {
  std::error_code error;
  const fs::path real = fs::canonical(old, error);
  if (error || fs::equivalent(old, fresh, error)) return;
  if (MappedFile(fresh).text().starts_with(MappedFile(old).text())) return;
  fail(
      "{} has been changed since it was downloaded; mend it, or delete it to have it fetched again",
      real.string());
}

}  // namespace pd::hub
