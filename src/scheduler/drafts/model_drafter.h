#pragma once

#include "model/model.h"
#include "scheduler/drafts/drafter.h"
#include "scheduler/worker.h"

namespace pd {

// Drafts with a smaller model or a prediction head, which `worker` has loaded.
std::shared_ptr<Drafter> make_model_drafter(std::unique_ptr<Worker> worker, const Model& model,
                                            const Model& target);

}  // namespace pd
