#include "backends/cuda/card.h"

#include <algorithm>
#include <cctype>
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

double link_rate(std::string address) {
  for (char& letter : address) letter = static_cast<char>(std::tolower(letter));
  std::error_code error;
  const auto card = std::filesystem::canonical("/sys/bus/pci/devices/" + address, error);
  const auto number = [](const std::filesystem::path& file) {
    double value = 0;
    std::ifstream(file) >> value;
    return value;
  };
  // An idle link slows down, so its speed is the best that both of its ends have.
  double speed = number(card / "max_link_speed");  // in GT/s
  if (const double port = number(card.parent_path() / "max_link_speed"); port > 0)
    speed = std::min(speed, port);
  const double lanes = number(card / "current_link_width");
  const bool is_known = speed > 0 && lanes > 0 && lanes <= 32;
  return 0.09e9 * (is_known ? speed * lanes : 16 * 16);
}

}  // namespace pd::cuda
