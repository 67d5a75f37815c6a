#pragma once

#include <string>

#include "base/json.h"
#include "cli/console.h"
#include "device/backend.h"
#include "engine/reply_json.h"
#include "engine/verify.h"

// Results, for people and for programs.
namespace pd::cli {

// Says on standard error which device did what, and how fast.
void report_reply(const Reply& reply, const GenerateOptions& options, int context,
                  Console& console);

OrderedJson answer_json(const Reply& reply, double load_ms);

std::string verdict_table(const Verdict& verdict);
OrderedJson verdict_json(const Verdict& verdict);

std::string devices_table(const std::vector<DeviceInfo>& devices);
OrderedJson devices_json(const std::vector<DeviceInfo>& devices);

void print_json(const OrderedJson& document, Console& console);

}  // namespace pd::cli
