#pragma once

#include "cli/arguments.h"
#include "cli/console.h"

// Each returns the exit status, or throws Error.
namespace pd::cli {

int run_command(const Arguments& arguments, Console& console);
int chat_command(const Arguments& arguments, Console& console);
int serve_command(const Arguments& arguments, Console& console);
int pull_command(const Arguments& arguments, Console& console);
int list_command(const Arguments& arguments, Console& console);
int rm_command(const Arguments& arguments, Console& console);
int bench_command(const Arguments& arguments, Console& console);
int plan_command(const Arguments& arguments, Console& console);
int tokenize_command(const Arguments& arguments, Console& console);
int verify_command(const Arguments& arguments, Console& console);
int perplexity_command(const Arguments& arguments, Console& console);
int export_command(const Arguments& arguments, Console& console);
int doctor_command(const Arguments& arguments, Console& console);
int devices_command(const Arguments& arguments, Console& console);

}  // namespace pd::cli
