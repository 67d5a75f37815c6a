#pragma once

#include <filesystem>
#include <string_view>

// Where a trace goes. Links are followed. Standard output and error, a FIFO, a character device and
// an empty file are written into; an earlier trace of ours is replaced; anything else is refused.
namespace pd {

// Throws Error unless a trace could be written to `path` now.
void check_trace_file(const std::filesystem::path& path);

// Checks again and writes. `events` is a JSON array. As a shell would, it waits for a FIFO's
// reader.
void write_trace_file(const std::filesystem::path& path, std::string_view events);

}  // namespace pd
