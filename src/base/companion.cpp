#include "base/companion.h"

#include <dlfcn.h>

#include <array>
#include <cstdint>

#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

namespace pd {
namespace {

namespace fs = std::filesystem;

fs::path folder_of(const char* file) {
  std::error_code missing;
  return fs::canonical(file, missing).parent_path();
}

fs::path program_folder() {
#ifdef __APPLE__
  std::array<char, 4096> path{};
  std::uint32_t size = path.size();
  ::_NSGetExecutablePath(path.data(), &size);
  return folder_of(path.data());
#else
  return folder_of("/proc/self/exe");
#endif
}

// Empty if this code is part of the program.
fs::path library_folder() {
  Dl_info info = {};
  const bool found =
      ::dladdr(reinterpret_cast<void*>(&library_folder), &info) != 0 && info.dli_fname;
  const std::string name = found ? fs::path(info.dli_fname).filename() : "";
  const bool is_library = name.starts_with("libpd.") || name.starts_with("_pd.");  // Python's
  return is_library ? folder_of(info.dli_fname) : fs::path();
}

}  // namespace

fs::path find_companion(const fs::path& name) {
  for (const fs::path& folder : {library_folder(), program_folder()}) {
    const fs::path top = folder.parent_path();
    for (const fs::path& place : {folder, top / "bin", top / "lib", top / "lib/pd-engine"}) {
      if (std::error_code missing; !folder.empty() && fs::exists(place / name, missing))
        return place / name;
    }
  }
  return program_folder() / name;
}

}  // namespace pd
