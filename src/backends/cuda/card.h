#pragma once

#include <string>

namespace pd::cuda {

// Whether the machine has an NVIDIA GPU, with or without a driver for it.
bool card_is_present();

// About how many bytes a second reach the card with this PCI address, by its link's kind.
double link_rate(std::string address);

}  // namespace pd::cuda
