#pragma once

#include <vector>

#include "base/json.h"
#include "engine/engine.h"

// How an answer came about, in the JSON that the commands and the server share.
namespace pd {

const char* name_of(Finish finish);

OrderedJson plan_json(const std::vector<PlanPart>& plan);

// Adds `plan`, `decode_device`, `notes` and `timings`.
void add_account(OrderedJson& json, const Answer& answer, const Engine& engine);

}  // namespace pd
