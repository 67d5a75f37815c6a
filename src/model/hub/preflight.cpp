#include "model/hub/preflight.h"

#include <algorithm>
#include <map>

#include "base/mapped_file.h"
#include "model/gguf/file.h"
#include "model/gguf/gguf.h"
#include "model/hub/retry.h"
#include "model/model.h"
#include "model/safetensors.h"

namespace pd::hub {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kFirstRead = 128 << 10;  // enough unless there is a vocabulary
constexpr std::uint64_t kMaxRead = 8 << 20;

// Makes stand-ins for `files`, under paths such as "owner/name/model.safetensors". Each header is
// fetched once, when first needed.
class StandIns {
 public:
  StandIns(Repository& repository, const std::vector<RemoteFile>& files,
           bool (*holds_header)(std::string_view), const HubSettings& settings)
      : repository_(repository), files_(files), holds_header_(holds_header), settings_(settings) {}

  fs::path path_of(const RemoteFile& file) const { return fs::path(repository_.id()) / file.name; }

  std::unique_ptr<MappedFile> operator()(const fs::path& path) {
    const auto file = std::ranges::find(files_, path, [&](auto& each) { return path_of(each); });
    if (file == files_.end()) {
      fail("the model needs {}, which is not among its parts; choose another copy", path.string());
    }
    std::string& head = heads_[file->name];
    while (head.size() < file->size && !holds_header_(head)) {
      const std::uint64_t more = std::clamp<std::uint64_t>(3 * head.size(), kFirstRead, kMaxRead);
      const std::uint64_t size = std::min<std::uint64_t>(head.size() + more, file->size);
      retry(settings_, [&] { repository_.read_head(*file, size, head); });
    }
    return std::make_unique<MappedFile>(path, head, file->size);
  }

 private:
  Repository& repository_;
  const std::vector<RemoteFile>& files_;
  bool (*holds_header_)(std::string_view);
  const HubSettings& settings_;
  std::map<std::string, std::string> heads_;
};

// The readers advise a fresh download of a damaged file, which is no help when it is the hub's.
template <class Action>
void as_on_the_hub(const Action& action) {
  constexpr std::string_view kAdvice = "; download it again";
  try {
    action();
  } catch (const Error& error) {
    std::string_view message = error.what();
    if (!message.ends_with(kAdvice)) throw;
    message.remove_suffix(kAdvice.size());
    fail("on the hub, {}; choose another copy of the model", message);
  }
}

}  // namespace

void preflight_safetensors(Repository& repository, const std::vector<RemoteFile>& files,
                           const Config& config, const HubSettings& settings) {
  FileNames names;
  for (const RemoteFile& file : files) names.insert(file.name);
  const MapFile map = StandIns(repository, files, holds_safetensors_header, settings);
  as_on_the_hub([&] { check_tensors(open_safetensors(repository.id(), names, map), config); });
}

void preflight_gguf(Repository& repository, const std::vector<RemoteFile>& parts, ModelFiles use,
                    const TextCheck& check_text, const HubSettings& settings) {
  const StandIns stand_ins(repository, parts, gguf::File::holds_header, settings);
  const fs::path first = stand_ins.path_of(parts.front());
  const MapFile map = stand_ins;
  as_on_the_hub([&] {
    if (use != ModelFiles::kTokenizer) {
      const Config config = gguf::read_config(first, map);
      if (use == ModelFiles::kAll)
        check_tensors(gguf::open_tensors(first, config.spec, 1, map), config);
    }
    if (check_text.gguf) check_text.gguf(gguf::File(first, map));
  });
}

}  // namespace pd::hub
