#pragma once

#include <string>

#include "cli/arguments.h"
#include "cli/console.h"

// The text that a command was given: piped, in files, or as an argument. None is dropped silently.
namespace pd::cli {

// Puts /dev/null in place of a standard input that cannot be read, so that it counts as empty and
// no file takes its number. Call it before anything is opened.
void secure_standard_input();

// Whether standard input is read beside the other parts, or only when `--file -` names it.
enum class Piped { kRead, kOnlyIfNamed };

// Standard input, each file and the argument, in that order and a blank line apart, as UTF-8
// without a BOM. It is "" for a prompt of ids. Throws Error if there is no text.
std::string read_prompt(const PromptArguments& prompt, Piped piped, Console& console);

// Byte for byte: the argument, the one file, or for want of both, standard input.
std::string read_exact_text(const PromptArguments& prompt, Console& console);

// Warns if standard input holds text, or may yet, and no --file named it. It neither waits nor
// takes a byte, since a script's loop may own the input. Call it last, when a writer has had time.
void warn_of_unread_input(const PromptArguments& prompt, Console& console);

}  // namespace pd::cli
