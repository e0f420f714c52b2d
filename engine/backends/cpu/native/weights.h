// A decoder's packed weights, in one mapping.
#pragma once

#include <optional>
#include <vector>

#include "matrix.h"

namespace tideloop {

// These five are the classes of models/architecture.py.
struct Rope {
  std::vector<float> frequencies;
  float scale;
  bool operator==(const Rope&) const = default;
};

struct Attention {
  int window;
  std::optional<Rope> rope;
  bool qk_norm;
};

struct DenseMlp {
  int size;
  int gate_up_size() const { return 2 * round_up(size, kPanel / 2); }
};

struct Layer {
  Attention attention;
  DenseMlp mlp;
};

struct Architecture {
  int vocab_size, hidden_size, num_heads, num_kv_heads, head_size;
  float norm_epsilon;
  bool tied_head;
  std::vector<Layer> layers;

  int num_layers() const { return layers.size(); }
  int query_size() const { return num_heads * head_size; }
  int key_size() const { return num_kv_heads * head_size; }
  int qkv_size() const { return query_size() + 2 * key_size(); }
};

using Norm = std::vector<float>;
using Parts = std::vector<Linear>;  // which share an input, and become one matrix

struct LayerWeights {
  Norm attention_norm, mlp_norm, query_norm, key_norm;
  Matrix qkv, output, gate_up, down;
};

class Weights {
 public:
  Weights(Machine& machine, Architecture shape, Format format);

  // In this order, so that the largest sources are dropped before most of the model is in memory.
  void add_embedding(const Parts& parts);
  void add_head(const Parts& parts, Norm norm);  // a tied head has no parts, and shares the embedding's matrix
  void add_layer(const Parts& qkv, const Parts& output, const Parts& gate_up, const Parts& down, Norm attention_norm,
                 Norm mlp_norm, Norm query_norm, Norm key_norm);

  size_t bytes() const { return pages_.size(); }

  const Architecture shape;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  Matrix embedding, head;

 private:
  Matrix pack(const Parts& parts, int outputs, int inputs, bool interleave = false);

  Machine& machine_;
  const Format format_;
  Pages pages_;
  size_t used_ = 0;
};

}  // namespace tideloop
