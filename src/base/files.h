#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace pd {

// The most that is read into memory from a prompt, a config or a tokenizer file.
inline constexpr std::size_t kMaxReadBytes = std::size_t{256} << 20;

// The file's bytes; "-" is standard input. Throws Error naming the file.
std::string read_file(const std::filesystem::path& path);

// Text as an editor saved it (UTF-8 with or without a BOM, or UTF-16 with one), as plain UTF-8.
// Line ends are kept. Throws Error, naming `source`, for any other encoding or a NUL.
std::string decode_text(std::string bytes, std::string_view source);

// read_file and decode_text, with CRLF turned into LF.
std::string read_text_file(const std::filesystem::path& path);

// Throws Error if `head`, the first bytes of `path`, is a Git LFS pointer and not the content.
void refuse_lfs_pointer(std::string_view head, const std::filesystem::path& path);

// What a folder holds, in no order; as much as can be read of it.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);

// Writes under a temporary name, then renames: readers see the old file or the new one.
// Whatever had the name is lost, so a path that a user gave must be checked first.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace pd
