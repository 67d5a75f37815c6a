#pragma once

#include <vector>

#include "base/json.h"
#include "engine/engine.h"
#include "pd/llm.h"

// How an answer came about, as the API gives it and in the JSON that the commands and the server
// share.
namespace pd {

const char* name_of(Reply::End end);
const char* name_of(Finish finish);

// All but the texts, the prompt and the seed.
Reply make_reply(const Answer& answer, const Engine& engine);

// Such as "36 on cpu:0, 1 on cpu:1".
std::string plan_text(const std::vector<PlanPart>& plan);
OrderedJson plan_json(const std::vector<PlanPart>& plan);

// Adds `plan`, `timeline`, `decode_device`, `notes` and `timings`.
void add_plan_and_timings(OrderedJson& json, const Reply& reply);

// As `run --json` prints it.
OrderedJson reply_json(const Reply& reply);

}  // namespace pd
