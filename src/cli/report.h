#pragma once

#include <string>

#include "base/json.h"
#include "cli/console.h"
#include "device/backend.h"
#include "engine/reply_json.h"
#include "engine/verify.h"

// Results, for people and for programs.
namespace pd::cli {

// Such as "1 token" or "2 tokens".
std::string count_text(std::size_t count, std::string_view noun);

// Has the answer printed as it comes, unless it is to be JSON, and a long prompt's progress shown.
GenerateOptions shown_on(Console& console, GenerateOptions options, bool json);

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
