#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "base/system.h"
#include "model/hub/hub.h"
#include "model/hub/names.h"

namespace pd {
namespace {

namespace fs = std::filesystem;

// The path in `variable`, with a leading "~" expanded as the Python tools do.
fs::path path_from(const char* variable, const fs::path& otherwise) {
  const std::string value = environment(variable);
  if (value == "~" || value.starts_with("~/")) return environment("HOME") + value.substr(1);
  return value.empty() ? otherwise : fs::path(value);
}

// `base` is empty if there is no home folder, and then so is the result.
fs::path below(const fs::path& base, const char* name) { return base.empty() ? base : base / name; }

std::string read_token(const fs::path& home) {
  std::string token(hub::trim(environment("HF_TOKEN")));
  if (token.empty()) std::ifstream(path_from("HF_TOKEN_PATH", below(home, "token"))) >> token;
  return token;
}

// The path built into libcurl is that of the machine that built it, so it comes last.
fs::path find_ca_bundle() {
  for (const char* variable : {"SSL_CERT_FILE", "CURL_CA_BUNDLE"}) {
    if (fs::path named = path_from(variable, {}); !named.empty()) return named;
  }
  for (const char* system : {"/etc/ssl/certs/ca-certificates.crt",  // Debian, Arch, Alpine
                             "/etc/pki/tls/certs/ca-bundle.crt",    // Red Hat
                             "/etc/ssl/ca-bundle.pem",              // SUSE
                             "/etc/ssl/cert.pem"}) {                // macOS
    std::error_code ignored;
    if (fs::is_regular_file(system, ignored)) return system;
  }
  return {};
}

}  // namespace

HubSettings HubSettings::from_environment() {
  HubSettings settings;
  if (std::string endpoint = environment("HF_ENDPOINT"); !endpoint.empty()) {
    settings.endpoint = endpoint.erase(endpoint.find_last_not_of('/') + 1);
  }
  const fs::path caches = path_from("XDG_CACHE_HOME", below(environment("HOME"), ".cache"));
  const fs::path home = path_from("HF_HOME", below(caches, "huggingface"));
  settings.cache = path_from("HF_HUB_CACHE", below(home, "hub"));
  settings.token = read_token(home);
  const std::string offline = lower_case(environment("HF_HUB_OFFLINE"));
  settings.offline = offline == "1" || offline == "on" || offline == "yes" || offline == "true";
  settings.ca_bundle = find_ca_bundle();
  if (const auto seconds = hub::parse_count(environment("HF_HUB_DOWNLOAD_TIMEOUT"))) {
    settings.stall_timeout = std::chrono::seconds(std::clamp<std::uint64_t>(*seconds, 1, 86400));
  }
  return settings;
}

}  // namespace pd
