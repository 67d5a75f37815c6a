#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "model/gguf/architectures.h"
#include "model/gguf/file.h"

namespace pd::gguf {

// What a file says of its model: the keys under its architecture's name, and a few small tensors.
// It notes which keys are asked for, so that none goes unheeded.
class Settings {
 public:
  explicit Settings(const Parts& parts);

  const Architecture& architecture() const { return architecture_; }
  const Metadata& metadata() const { return parts_.first().metadata(); }

  // The whole key, which then counts as heeded.
  const std::string& key(std::string_view name);

  // Whether the architecture has this key as its own.
  bool knows(std::string_view name) const;
  // Such a key's value, unless it is absent or 0, which converters write for a feature that is off.
  std::optional<float> factor(std::string_view name);
  int count(std::string_view name, int most);

  // block_count includes these, which come last and are not run.
  int drafting_layers();
  // From `least` to `most`. The file has one for all layers, or a list.
  std::vector<int> sizes(std::string_view name, int layers, int most, int least = 1);
  // The file has a list, or a period whose last layer is the one without. A period of 0 never ends.
  std::vector<bool> pattern(std::string_view name, int layers, int usual_period);

  bool has_tensor(std::string_view name) const { return parts_.tensors().contains(name); }
  bool has_tensor(int layer, std::string_view name) const;
  // The columns of a layer's matrix, which must be there.
  int columns(int layer, std::string_view name, int most) const;
  // All 1 if the file stands in for one that is not downloaded yet.
  std::vector<float> vector(std::string_view name, int size) const;
  const std::string& file() const { return parts_.first().name(); }

  void refuse_other_keys();

 private:
  const Parts& parts_;
  const Architecture& architecture_;
  std::set<std::string, std::less<>> heeded_;
};

}  // namespace pd::gguf
