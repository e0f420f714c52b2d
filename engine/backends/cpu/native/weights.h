// A decoder's packed weights, in one mapping.
#pragma once

#include "architecture.h"
#include "matrix.h"

namespace tideloop {

using Vector = std::vector<float>;

// For matrices of floats. The head's is the embedding's too.
struct Formats {
  Format head, qkv, output, gate_up, down;
};

// Those that the layer lacks are empty.
struct LayerVectors {
  Vector attention_norm, attention_post_norm, mlp_norm, mlp_post_norm, query_norm, key_norm, sinks;
};

struct MlpWeights {
  Matrix gate_up, down;
};

struct LayerWeights {
  LayerVectors vectors;
  Matrix qkv, output, router;
  std::vector<MlpWeights> mlps;  // one, or one for each expert
};

class Weights {
 public:
  // Levels that are kept as stored take less. They may replace only the formats of 16 bits or more.
  static size_t bytes(const Architecture& shape, Formats formats);

  Weights(Machine& machine, Architecture shape, Formats formats);

  // In this order, so that the largest sources are dropped before most of the model is in memory.
  void add_embedding(const Parts& parts);
  void add_head(const Parts& parts, Vector norm);  // a tied head has no parts, and shares the embedding's matrix
  void add_layer(LayerVectors vectors, const Parts& qkv, const Parts& output, const Parts& router);
  void add_mlp(const Parts& gate_up, const Parts& down);  // to the last layer

  // Instead of those four: takes the next part of a complete model of the same shape, whose embedding it shares.
  void copy_part(const Weights& source);

  bool is_complete() const { return layers.size() == shape.layers.size() && !lacks_mlp(); }
  size_t bytes() const { return used_; }

  const Architecture shape;
  std::vector<LayerWeights> layers;
  Vector final_norm;
  Matrix embedding, head;

 private:
  bool lacks_mlp() const {
    return !layers.empty() && int(layers.back().mlps.size()) < shape.layers[layers.size() - 1].num_mlps();
  }
  Matrix allocate(Format format, int outputs, int inputs, const Parts& parts = {});
  LayerWeights& allocate_layer(LayerVectors vectors, const Parts& qkv = {}, const Parts& output = {});
  MlpWeights& allocate_mlp(const Parts& gate_up = {}, const Parts& down = {});

  Machine& machine_;
  const Formats formats_;
  Pages pages_;
  size_t used_ = 0;
};

}  // namespace tideloop
