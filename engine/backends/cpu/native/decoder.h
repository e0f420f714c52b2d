// One step of the model, from token ids to sampled tokens. It owns the KV cache.
#pragma once

#include <span>

#include "experts.h"
#include "lora.h"
#include "sampler.h"
#include "weights.h"

namespace tideloop {

// As Batch in backends/protocol.py.
struct Batch {
  std::span<const int32_t> tokens, positions, token_starts, blocks, block_starts, logit_rows;
  std::span<const Lora* const> adapters;  // for each sequence its own or null; empty if none has one
};

class Decoder {
 public:
  Decoder(Machine& machine, const Weights& weights, CacheLayout layout, Format cache_format, int num_blocks);

  // A block holds all layers of a group, so the pool's memory is touched block by block as it fills.
  static size_t block_bytes(const Architecture& shape, const CacheLayout& layout, Format cache_format) {
    return size_t(layout.layers_per_block) * shape.num_kv_heads * head_bytes(cache_format, shape.head_size);
  }

  // The weights are the model's own, or a copy of them in other formats.
  void step(const Weights& weights, const Batch& batch, const SamplingRows& rows, const Sampled& out);

 private:
  struct Token {
    int position;
    int table;  // where its sequence's blocks start, in each of `tables_`
    int id;
    int logit_row;  // or -1
    const Lora* adapter;
  };
  // Rows with consecutive positions in one sequence, which attend together.
  struct Run {
    int first_row, tokens;
  };

  int rows() const { return tokens_.size(); }
  const int32_t* blocks(int layer, int row) const { return &tables_[layout_.groups[layer]][tokens_[row].table]; }
  HeadCache head_cache(int layer, int kv_head) const;
  void read_batch(const Batch& batch);
  void embed(const Matrix& embedding);
  void plan_attention();
  void plan_adapters();
  void start_read_ahead(int layer);
  void keep_logit_rows();
  void sort_by_logit_row();
  void normalize(const Vector& weight, int first_row, int count, const Matrix& next);
  const LoraProduct* normalize_and_reduce(const Vector& weight, int layer, Role role, const Matrix& matrix);
  const LoraProduct* reduce_and_encode(const Rows& in, int layer, Role role, const Matrix& matrix);
  void cache_keys_and_values(int index, const LayerVectors& vectors);
  AttentionJob attention_job(int layer, const Vector& sinks, int task, int slot) const;
  void attend(int layer, const Vector& sinks);
  void feed_forward(int index, const LayerWeights& layer, const Matrix& next);
  void add_product(const Matrix& matrix, const Rows& in, const LoraProduct* lora, const Vector& post_norm,
                   const Matrix& next);
  void add_update(const Vector& post_norm);

  Machine& machine_;
  const Architecture shape_;
  const CacheLayout layout_;
  const Format cache_format_;
  const int num_blocks_;
  Pages cache_;
  Sampler sampler_;
  Mixture mixture_;
  LoraRows adapters_;

  std::vector<Token> tokens_;                 // sorted by adapter
  std::vector<std::vector<int32_t>> tables_;  // for each group, all block tables end to end
  std::vector<Run> runs_;
  Rows hidden_, normed_, qkv_, mixed_, gated_, update_, angles_, logits_;
  const Rope* angles_of_ = nullptr;  // whose angles are in `angles_`, for this step
  int segments_ = 0;                 // the most that an attention job has
  bool splits_context_ = false;      // whether each segment is a task of its own
  size_t slot_floats_ = 0;
  Pages scratch_, partials_;  // the first has an equal part for each thread, the second a slot for each job at work
};

}  // namespace tideloop
