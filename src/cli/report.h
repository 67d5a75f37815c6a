#pragma once

#include <string>

#include "base/json.h"
#include "cli/console.h"
#include "engine/engine.h"

// An answer's facts, for people and for programs.
namespace pd::cli {

// Says on standard error which device did what, and how fast.
void report_answer(const Answer& answer, const Request& request, const Engine& engine,
                   Console& console);

OrderedJson answer_json(const Answer& answer, const Request& request, const Engine& engine,
                        double load_ms);

void print_json(const OrderedJson& document, Console& console);

}  // namespace pd::cli
