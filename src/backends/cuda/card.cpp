#include "backends/cuda/card.h"

#include <filesystem>
#include <fstream>
#include <string>

namespace pd::cuda {

bool card_is_present() {
  std::error_code error;
  if (std::filesystem::exists("/dev/nvidiactl", error)) return true;
  for (const auto& device : std::filesystem::directory_iterator("/sys/bus/pci/devices", error)) {
    std::string vendor;
    std::string kind;
    std::ifstream(device.path() / "vendor") >> vendor;
    std::ifstream(device.path() / "class") >> kind;
    if (vendor == "0x10de" && kind.starts_with("0x03")) return true;  // NVIDIA, display controller
  }
  return false;
}

}  // namespace pd::cuda
