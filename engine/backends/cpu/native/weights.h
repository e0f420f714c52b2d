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
  bool operator==(const Attention&) const = default;
};

struct DenseMlp {
  int size;
  int gate_up_size() const { return 2 * round_up(size, kPanel / 2); }
  bool operator==(const DenseMlp&) const = default;
};

struct Layer {
  Attention attention;
  DenseMlp mlp;
  bool operator==(const Layer&) const = default;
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
  bool operator==(const Architecture&) const = default;
};

using Norm = std::vector<float>;

// The head's is the embedding's too.
struct Formats {
  Format head, qkv, output, gate_up, down;
};

struct LayerWeights {
  struct {
    Norm attention, mlp, query, key;
  } norms;
  Matrix qkv, output, gate_up, down;
};

class Weights {
 public:
  static size_t bytes(const Architecture& shape, Formats formats);

  Weights(Machine& machine, Architecture shape, Formats formats);

  // In this order, so that the largest sources are dropped before most of the model is in memory.
  void add_embedding(const Parts& parts);
  void add_head(const Parts& parts, Norm norm);  // a tied head has no parts, and shares the embedding's matrix
  void add_layer(const Parts& qkv, const Parts& output, const Parts& gate_up, const Parts& down, Norm attention_norm,
                 Norm mlp_norm, Norm query_norm, Norm key_norm);

  // Instead of those three: takes the next part of a complete model of the same shape, whose embedding it shares.
  void copy_part(const Weights& source);

  bool is_complete() const { return layers.size() == shape.layers.size(); }
  size_t bytes() const { return pages_.size(); }

  const Architecture shape;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  Matrix embedding, head;

 private:
  Matrix allocate(Format format, int outputs, int inputs);
  LayerWeights& allocate_layer();

  Machine& machine_;
  const Formats formats_;
  Pages pages_;
  size_t used_ = 0;
};

}  // namespace tideloop
