#include "model/hub/local.h"

#include <fstream>

#include "base/error.h"
#include "base/files.h"
#include "model/hub/gguf_names.h"
#include "model/hub/names.h"

namespace pd::hub {

namespace fs = std::filesystem;

void require_gguf(const fs::path& file) {
  std::error_code ignored;
  if (fs::is_regular_file(file, ignored)) {
    std::string magic(4, ' ');
    std::ifstream(file).read(magic.data(), 4);
    if (magic == "GGUF" || lower_case(file.string()).ends_with(".gguf")) return;
  }
  fail("{:?} is not a GGUF file; give the folder that holds it, with config.json and the tokenizer",
       file.string());
}

void refuse_gguf_folder(const fs::path& folder, ModelFiles files) {
  FileNames names;
  for (const fs::path& entry : entries_of(folder)) names.insert(entry.filename());
  const std::vector<GgufModel> models = gguf_models(names);
  const bool described =
      names.contains(files == ModelFiles::kTokenizer ? "tokenizer.json" : "config.json");
  const bool has_weights = names.contains(kWeights) || names.contains(kIndex);
  if (models.empty() || (described && (has_weights || files != ModelFiles::kAll))) return;
  fail("{} is a folder of GGUF files; name the file itself, such as {}", folder.string(),
       (folder / models[0].files[0]).string());
}

}  // namespace pd::hub
