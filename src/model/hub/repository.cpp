#include "model/hub/repository.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/json.h"
#include "model/hub/names.h"

namespace pd::hub {
namespace {

constexpr std::size_t kMaxListingBytes = std::size_t{32} << 20;

// "" unless `object` is an object with a string under `key`.
std::string string_at(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : "";
}

std::string bare_etag(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

}  // namespace

Repository::Repository(std::string id, const HubSettings& settings)
    : id_(std::move(id)), settings_(settings), http_(settings) {}

Revision Repository::main_revision() {
  std::string text;
  const auto collect = [&](const Response&, std::string_view piece) {
    text += piece;
    if (text.size() > kMaxListingBytes) fail_answer("an endless list of files");
  };
  const std::string url = fmt::format("{}/api/models/{}/revision/main", settings_.endpoint, id_);
  check(http_.send({.url = url, .on_body = collect}), "the list of files");

  Json info;
  try {
    info = parse_json(text, url);
  } catch (const Error&) {
    fail_answer("something other than JSON");  // such as a network's log-in page
  }
  Revision revision{.commit = string_at(info, "sha")};
  if (!is_sha1(revision.commit)) fail_answer("no valid commit");
  if (!info["siblings"].is_array()) fail_answer("no list of files");
  for (const Json& file : info["siblings"]) revision.files.insert(string_at(file, "rfilename"));
  if (std::string id = string_at(info, "id"); lower_case(id) == lower_case(id_))
    id_ = std::move(id);
  return revision;
}

// The hub describes a file in the x-linked headers of its redirect, since the etag of the store
// behind it is no digest that we know. A mirror may serve the file itself, with plain headers.
RemoteFile Repository::describe(const std::string& commit, const std::string& name) {
  std::string etag;
  std::string size;
  const auto needs_more = [&](const Response& response) {
    if (etag.empty()) etag = response.header("x-linked-etag");
    if (size.empty()) size = response.header("x-linked-size");
    return etag.empty() || size.empty();
  };
  const Response last =
      http_.send({.url = url_of(commit, name), .head = true, .follow = needs_more});
  if (last.redirect.empty()) check(last, name);
  needs_more(last);

  etag = bare_etag(etag.empty() ? last.header("etag") : etag);
  if (!is_sha1(etag) && !is_sha256(etag)) fail_answer("no valid checksum for " + name);
  const auto bytes = parse_count(size.empty() ? last.header("content-length") : size);
  if (!bytes || *bytes >> 50) fail_answer("no valid size for " + name);
  return {.name = name, .commit = commit, .etag = etag, .size = *bytes};
}

void Repository::read(const RemoteFile& file, std::uint64_t offset,
                      const std::function<void(std::uint64_t, std::string_view)>& take) {
  std::optional<std::uint64_t> position;
  const auto pass_on = [&](const Response& response, std::string_view piece) {
    if (!position && piece.empty()) return take(offset, piece);
    // A part that begins elsewhere than it was asked to fails the checksum.
    if (!position) position = response.status == 206 ? offset : 0;
    if (*position + piece.size() > file.size) fail_answer("too many bytes for " + file.name);
    take(*position, piece);
    *position += piece.size();
  };
  // Each try begins at the hub, because the signed addresses that it redirects to expire.
  check(http_.send({.url = url_of(file.commit, file.name), .offset = offset, .on_body = pass_on}),
        file.name);
  if (position != file.size) {
    fail<TransientError>("{} of {} arrived cut short; run again to resume", file.name, id_);
  }
}

void Repository::read_head(const RemoteFile& file, std::uint64_t size, std::string& head) {
  struct Enough : std::exception {};
  if (head.size() >= size) return;
  bool begun = false;
  const auto collect = [&](const Response& response, std::string_view piece) {
    // A server that does not do ranges sends all of the file, and has to be cut off.
    if (!std::exchange(begun, true) && response.status != 206) head.clear();
    head += piece;
    if (head.size() > size) throw Enough();
  };
  try {
    check(http_.send({.url = url_of(file.commit, file.name),
                      .offset = head.size(),
                      .end = size,
                      .on_body = collect}),
          file.name);
  } catch (const Enough&) {
    head.resize(size);
  }
  if (head.size() < size) {
    fail<TransientError>("{} of {} arrived cut short; run again", file.name, id_);
  }
}

std::string Repository::url_of(const std::string& commit, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, id_, commit, escape_path(name));
}

void Repository::check(const Response& response, std::string_view what) const {
  const long status = response.status;
  if (status / 100 == 2) return;
  const std::chrono::seconds wait = response.asked_wait();
  const std::string when = wait.count() > 0 ? fmt::format("in {} s", wait.count()) : "later";
  if (status == 429) {
    const bool anonymous = settings_.token.empty() || http_.token_refused();
    throw TransientError(fmt::format("the hub is limiting requests (HTTP 429); try again {}{}",
                                     when, anonymous ? ", or set HF_TOKEN" : ""),
                         wait);
  }
  if (status >= 500 || status == 408 || !response.from_hub) {
    throw TransientError(fmt::format("the hub failed to serve {} of {} (HTTP {}); try again {}",
                                     what, id_, status, when),
                         wait);
  }
  const std::string code = response.header("x-error-code");
  if (http_.token_refused() && (status == 401 || status == 403)) {
    fail(
        "{} refuses your token, which may have expired, and will not serve {} without one; check "
        "the spelling, and renew HF_TOKEN or the token file",
        settings_.endpoint, id_);
  }
  if (code == "GatedRepo") {
    fail("{} is gated; accept its terms at {}/{} and set HF_TOKEN to a token of that account", id_,
         settings_.endpoint, id_);
  }
  if (code == "EntryNotFound" || code == "RevisionNotFound") {
    fail("the hub lacks {} of {}; try again later, or choose another model", what, id_);
  }
  // To hide private models, the hub answers an unknown name with 401.
  if (status == 401 || status == 403 || status == 404) {
    fail(
        "{} is not a folder here, nor a model that {} will serve (HTTP {}); check the spelling, {}",
        id_, settings_.endpoint, status,
        settings_.token.empty() ? "or set HF_TOKEN if it is private"
                                : "and that your token (HF_TOKEN) is valid and has access");
  }
  fail_answer(fmt::format("HTTP {} for {}", status, what));
}

void Repository::fail_answer(std::string_view fault) const {
  fail("asked about {}, {} sent {}; check HF_ENDPOINT and any proxy", id_, settings_.endpoint,
       fault);
}

}  // namespace pd::hub
