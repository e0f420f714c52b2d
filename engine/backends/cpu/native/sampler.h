// Chooses tokens and takes log-probs without sorting the vocabulary. Its twin is sampling/reference.py.
#pragma once

#include <span>

#include "machine.h"
#include "memory.h"

namespace tideloop {

// As SamplingRows and Sampled in sampling/rows.py.
struct SamplingRows {
  std::span<const int32_t> target;
  std::span<const float> temperature;
  std::span<const int32_t> top_k;
  std::span<const float> top_p, min_p;
  std::span<const double> draw;
  std::span<const bool> wants_log_prob;
  std::span<const int32_t> top_n, edit_starts, edit_tokens;
  std::span<const float> edit_scales, edit_biases;
  std::span<const int32_t> masked_rows;
  std::span<const uint8_t> masks;
  std::span<const int32_t> exported_rows;
};

struct Sampled {
  std::span<int32_t> tokens;
  std::span<float> log_probs;
  std::span<int32_t> top_tokens;
  std::span<float> top_log_probs, logits;
};

class Sampler {
 public:
  Sampler(Machine& machine, int vocab_size);

  // Throws unless the rows can be used without leaving any array.
  void check(const SamplingRows& rows, const Sampled& out) const;

  // `logits` holds `count` rows, from `first_row` on, and is overwritten.
  void sample(const Rows& logits, int first_row, int count, const SamplingRows& rows, const Sampled& out);

 private:
  struct Scratch {
    float *weights, *edited;
  };

  void sample_row(float* logits, int row, const SamplingRows& rows, const Sampled& out, Scratch scratch) const;
  // Null if an edit gives NaN.
  const float* edit(const float* logits, int row, const SamplingRows& rows, float* edited) const;
  int choose(const float* logits, int row, const SamplingRows& rows, Scratch scratch) const;

  Machine& machine_;
  const int vocab_size_, padded_size_;
  const size_t mask_bytes_;
  Rows scratch_;
};

}  // namespace tideloop
