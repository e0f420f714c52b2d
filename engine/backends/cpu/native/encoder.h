// The layers of a BERT-like encoder (see pooling/bert.py), over sequences that follow each other without padding.
#pragma once

#include <span>
#include <vector>

#include "matrix.h"

namespace tideloop {

struct LayerNorm {
  std::vector<float> weight, bias;
};

class Encoder {
 public:
  // `position_bias` is empty, or has for each head a bias for each distance from 1 - longest to longest - 1.
  Encoder(Machine& machine, Format format, int hidden_size, int num_heads, int mlp_size, float epsilon,
          LayerNorm input_norm, std::vector<float> position_bias);

  void add_layer(const Parts& qkv, const Parts& output, LayerNorm attention_norm, const Parts& up, const Parts& down,
                 LayerNorm mlp_norm);

  // Turns the tokens' embeddings into the last layer's states, in place. `starts` ends with the number of tokens.
  void run(std::span<float> states, std::span<const int32_t> starts);

 private:
  struct Layer {
    Matrix qkv, output, up, down;
    LayerNorm attention_norm, mlp_norm;
  };

  Matrix pack(const Parts& parts, int outputs, int inputs);
  LayerNorm checked(LayerNorm norm) const;
  int longest_sequence(std::span<const float> states, std::span<const int32_t> starts) const;
  void normalize(const LayerNorm& norm, int tokens, const Matrix& next);
  void attend(std::span<const int32_t> starts);

  Machine& machine_;
  const Format format_;
  const int hidden_size_, num_heads_, mlp_size_;
  const float epsilon_;
  const LayerNorm input_norm_;
  const std::vector<float> position_bias_;
  std::vector<Pages> weight_pages_;
  std::vector<Layer> layers_;
  Rows hidden_, input_, qkv_, mlp_;  // `input_` is what the next product reads
  Pages scratch_;                    // of attention, an equal part for each thread
};

}  // namespace tideloop
