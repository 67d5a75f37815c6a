#pragma once

#include <memory>

#include "backends/remote/options.h"
#include "device/backend.h"

namespace pd::test {

// `remote`, with a worker on this machine that starts when a runner loads and ends with it.
std::shared_ptr<const Backend> make_loopback_worker(std::shared_ptr<const Backend> device,
                                                    const PeerOptions& options = {});

}  // namespace pd::test
