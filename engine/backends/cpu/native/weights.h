// A decoder's packed weights, in one mapping and in the order in which a step reads them.
#pragma once

#include <vector>

#include "matrix.h"

namespace tideloop {

struct Shape {
  int vocab_size, hidden_size, mlp_size, num_layers, num_heads, num_kv_heads, head_size;
  float norm_epsilon;
  std::vector<float> rope_frequencies;
  float rope_scale;

  int query_size() const { return num_heads * head_size; }
  int key_size() const { return num_kv_heads * head_size; }
  int qkv_size() const { return query_size() + 2 * key_size(); }
  int gate_up_size() const { return 2 * round_up(mlp_size, kPanel / 2); }
};

struct Layer {
  int window;
  bool rotated;
  std::vector<float> attention_norm, mlp_norm;
  std::vector<float> query_norm, key_norm;  // empty for none
  Matrix qkv{}, output{}, gate_up{}, down{};
};

class Weights {
 public:
  Weights(Machine& machine, Shape shape, Format format);

  // `layer` comes with everything but its matrices.
  void add_layer(Layer layer, const Source& query, const Source& key, const Source& value, const Source& output,
                 const Source& gate, const Source& up, const Source& down);
  // Without a head of its own, the model's embedding is stored once and serves as both.
  void finish(const Source& embedding_source, const Source* head_source, std::vector<float> final_norm_weight);

  size_t bytes() const { return pages_.size(); }

  const Shape shape;
  std::vector<Layer> layers;
  std::vector<float> final_norm;
  Matrix embedding, head;

 private:
  Matrix take(int outputs, int inputs);

  Machine& machine_;
  const Format format_;
  Pages pages_;
  size_t used_ = 0;
};

}  // namespace tideloop
