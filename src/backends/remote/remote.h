#pragma once

#include <memory>

#include "backends/remote/peer.h"
#include "device/backend.h"

namespace pd {

// Another `pd-engine serve`, as a device that only prefills. Loading connects `peer`, so load once.
std::unique_ptr<Backend> make_remote_backend(std::shared_ptr<remote::Peer> peer);

}  // namespace pd
