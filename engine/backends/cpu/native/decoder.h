// One step of the model, from token ids to sampled tokens. It owns the KV cache.
#pragma once

#include <span>

#include "sampler.h"
#include "weights.h"

namespace tideloop {

// As Batch in backends/protocol.py.
struct Batch {
  std::span<const int32_t> tokens, positions, token_starts, blocks, block_starts, logit_rows;
};

class Decoder {
 public:
  Decoder(Machine& machine, const Weights& weights, Format cache_format, int num_blocks);

  // A block holds all layers, so the pool's memory is touched block by block as it fills.
  static size_t block_bytes(const Architecture& shape, Format cache_format) {
    return size_t(shape.num_layers()) * shape.num_kv_heads * head_bytes(cache_format, shape.head_size);
  }

  // The weights are the model's own, or a copy of them in other formats.
  void step(const Weights& weights, const Batch& batch, const SamplingRows& rows, const Sampled& out);

 private:
  struct Token {
    int position;
    const int32_t* blocks;
  };
  // Rows with consecutive positions in one sequence, which attend together.
  struct Run {
    int first_row, tokens;
  };

  int rows() const { return tokens_.size(); }
  HeadCache head_cache(int layer, int kv_head) const;
  void read_batch(const Batch& batch);
  void embed(const Matrix& embedding, const Batch& batch);
  void plan_attention();
  void plan_read_ahead(const Weights& weights);
  void keep_only(std::span<const int32_t> kept);
  void normalize(const Norm& weight, int first_row, int count, const Matrix& next);
  void cache_keys_and_values(int index, const LayerWeights& layer);
  AttentionJob attention_job(int layer, int task, int slot) const;
  void attend(int layer);
  void feed_forward(const LayerWeights& layer, const Matrix& next);

  Machine& machine_;
  const Architecture shape_;
  const Format cache_format_;
  const int num_blocks_;
  Pages cache_;
  Sampler sampler_;

  std::vector<Token> tokens_;
  std::vector<Run> runs_;
  Rows hidden_, normed_, qkv_, mixed_, gated_, angles_, logits_;
  const Rope* angles_of_ = nullptr;  // whose angles are in `angles_`, for this step
  int segments_ = 0;                 // the most that an attention job has
  bool splits_context_ = false;      // whether each segment is a task of its own
  size_t slot_floats_ = 0;
  Pages scratch_, partials_;  // the first has an equal part for each thread, the second a slot for each job at work
};

}  // namespace tideloop
