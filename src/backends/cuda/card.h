#pragma once

namespace pd::cuda {

// Whether the machine has an NVIDIA GPU, with or without a driver for it.
bool card_is_present();

}  // namespace pd::cuda
