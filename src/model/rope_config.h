#pragma once

#include "model/config.h"
#include "model/config_fields.h"

namespace pd {

// Reads a config.json's RoPE settings, in either spelling: older files have rope_theta and
// rope_scaling, and newer ones have both inside rope_parameters.
class RopeReader {
 public:
  // `known` has the family's keys. With `by_layer_type`, windowed and full layers have settings of
  // their own. The spec must have its context, which YaRN may lengthen.
  RopeReader(const Fields& keys, const Json& known, bool by_layer_type, Config& config);

  // The index in the spec's ropes of the one for such a layer, which is added if it is new.
  int add(int head_dim, bool windowed);
  double theta(bool windowed) const;
  QueryGrowth query_growth() const;
  // What latent attention's scores are multiplied by, when RoPE is stretched.
  float score_gain() const;

 private:
  Json merge(bool windowed) const;
  Fields settings(bool windowed) const { return {windowed ? windowed_ : full_, keys_.file()}; }
  int original_context(const Fields& scaling) const;
  void apply_yarn(const Fields& scaling, double base, Rope& rope);
  void apply_longrope(const Fields& scaling, Rope& rope);

  const Fields& keys_;
  const Json& known_;
  bool by_layer_type_;
  Config& config_;
  int stated_context_;
  Json full_;
  Json windowed_;
};

}  // namespace pd
