#include "server/page.h"

#include <array>

namespace pd::server {
namespace {

struct File {
  std::string_view path;
  std::string_view text;
};

constexpr auto kFiles = std::to_array<File>({
#include "server/page_files.inc"
});

// Even if an answer did become markup, the browser would run and fetch nothing for it.
constexpr const char* kPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for "
    "'script'";

}  // namespace

std::optional<HttpResponse> page_response(std::string_view path) {
  if (path == "/") path = "/index.html";
  for (const File& file : kFiles) {
    if (file.path != path) continue;
    const std::string type = path.ends_with(".js")    ? "javascript"
                             : path.ends_with(".css") ? "css"
                                                      : "html";
    return HttpResponse{.content_type = "text/" + type + "; charset=utf-8",
                        .body = std::string(file.text),
                        .headers = {{"Content-Security-Policy", kPolicy}}};
  }
  return std::nullopt;
}

}  // namespace pd::server
