#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <string_view>

#include "model/hub/http.h"
#include "model/hub/hub.h"

namespace pd::hub {

using FileNames = std::set<std::string>;

struct Revision {
  std::string commit;  // passes is_sha1
  FileNames files;     // as the server gave them, so not yet safe to use as paths
};

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string etag;  // the content's digest; passes is_sha1 or is_sha256
  std::uint64_t size = 0;
};

// One model's repository on the hub. Each call is one try, and throws TransientError or Error.
class Repository {
 public:
  Repository(std::string id, const HubSettings& settings);  // `settings` must outlive this.

  // After main_revision(), with the capitals that the hub gives it.
  const std::string& id() const { return id_; }

  Revision main_revision();
  RemoteFile describe(const std::string& commit, const std::string& name);

  // Passes pieces of the file to `take`, in order, each with its position. The first is at
  // `offset`, or at 0 if the server cannot resume. Pieces are empty while the server is silent.
  void read(const RemoteFile& file, std::uint64_t offset,
            const std::function<void(std::uint64_t position, std::string_view piece)>& take);

  // Lengthens `head`, the file's first bytes, to `size` of them, which is no more than it has.
  void read_head(const RemoteFile& file, std::uint64_t size, std::string& head);

 private:
  std::string url_of(const std::string& commit, const std::string& name) const;
  void check(const Response& response, std::string_view what) const;
  [[noreturn]] void fail_answer(std::string_view fault) const;

  std::string id_;
  const HubSettings& settings_;
  Http http_;
};

}  // namespace pd::hub
