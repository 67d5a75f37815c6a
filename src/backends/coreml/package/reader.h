#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>

#include "backends/coreml/package/program.h"
#include "base/mapped_file.h"

namespace pd::coreml {

// An .mlpackage folder as it is on disk, with its weight file mapped.
class Package {
 public:
  // Checks every size and offset, and that the model's description agrees with its program.
  // Whether the ops make sense is left to what runs them. Throws Error naming the package.
  explicit Package(const std::filesystem::path& folder);

  const std::vector<Program>& functions() const { return functions_; }
  const Program& function(std::string_view name) const;  // Throws Error if there is none such.

  // The numbers of one of the functions' constants that a blob may hold, aligned for their type.
  std::span<const std::byte> data(const Value& value) const;

  // What was computed from data() holds only once this has passed; see MappedFile::check.
  void check_files() const { weights_->check(); }

 private:
  std::vector<Program> functions_;
  std::unique_ptr<MappedFile> weights_;
};

}  // namespace pd::coreml
