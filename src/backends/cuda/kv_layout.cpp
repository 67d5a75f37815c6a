#include "backends/cuda/kv_layout.h"

#include "backends/cuda/kernels/latent.h"

namespace pd::cuda {

KvLayout::KvLayout(const ModelSpec& spec) : parts_(spec.layers.size()) {
  const Retention retention(spec);
  const std::size_t number_bytes = size_of(DType::kF16);
  const bool coded = spec.kv_type == KvType::kQ8;
  page_bytes_.resize(retention.groups().size());
  for (int layer = 0; layer < spec.layer_count(); ++layer) {
    const int group = retention.layers()[layer].group;
    std::size_t& bytes = page_bytes_[group];
    Part& part = parts_[layer];
    part.place = {group, static_cast<int>(page_bytes_.size()), bytes / number_bytes};
    const Mixer& mixer = spec.layers[layer].mixer;
    if (const auto* attention = std::get_if<AttentionSpec>(&mixer)) {
      part.heads = {attention->heads, attention->kv_heads, attention->head_dim, coded};
      if (attention->kv_from) {
        part.place = parts_[*attention->kv_from].place;
      } else {
        bytes += part.heads.part_bytes();
      }
    } else if (const auto* latent = std::get_if<LatentAttentionSpec>(&mixer)) {
      part.heads = {latent->heads, 1, latent->row_dim(), coded};
      part.latent = true;
      bytes += coded ? coded_bytes(coded_pitch(latent->row_dim()))
                     : number_bytes * kPageTokens * latent_pitch(*latent);
    }
  }
}

}  // namespace pd::cuda
