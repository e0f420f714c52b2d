// What a BERT-like encoder needs besides products: layer norm, exact GELU and attention in both directions.
#pragma once

#include "../kernels.h"
#include "rowwise.h"
#include "tile.h"

namespace tideloop {
namespace {

void layer_norm(float* row, const float* weight, const float* bias, float epsilon, int size) {
  const int whole = size / kLanes * kLanes;
  Floats sums{}, squares{};
  for (int i = 0; i < whole; i += kLanes) sums += load(row + i);
  float mean = sum_lanes(sums);
  for (int i = whole; i < size; ++i) mean += row[i];
  mean /= size;
  for (int i = 0; i < whole; i += kLanes) squares = multiply_add(load(row + i) - mean, load(row + i) - mean, squares);
  float square_sum = sum_lanes(squares);
  for (int i = whole; i < size; ++i) square_sum += (row[i] - mean) * (row[i] - mean);
  const float scale = 1 / __builtin_sqrtf(square_sum / size + epsilon);
  for (int i = 0; i < size; ++i) row[i] = (row[i] - mean) * scale * weight[i] + bias[i];
}

// max(x, 0) - |x| erfc(|x| / sqrt 2) / 2, with formula 7.1.26 of Abramowitz and Stegun, whose error is 1.5e-7.
void gelu(float* row, int size) {
  constexpr float kSeries[] = {-1.453152027f / 2, 1.421413741f / 2, -0.284496736f / 2, 0.254829592f / 2};
  for (int i = 0; i < size; i += kLanes) {
    const Floats x = load(row + i), magnitude = Floats(Words(x) & 0x7fffffff);
    const Floats t = 1.0f / multiply_add(magnitude, splat(0.3275911f * 0.70710678f), splat(1));
    Floats series = splat(1.061405429f / 2);
    UNROLLED for (float coefficient : kSeries) series = multiply_add(series, t, splat(coefficient));
    store(row + i, larger(x, Floats{}) - magnitude * t * series * exponential(x * x * -0.5f));
  }
}

// Keys become panels with a column for each token, and values panels with an input for each token.
INLINE void pack_head(const EncoderAttentionJob& job, float* keys, float* values) {
  const int head_size = job.head_size;
  for (int token = 0; token < round_up(job.tokens, kPanel); ++token) {
    const int from = least(token, job.tokens - 1);  // the last panel is filled with copies, which get no weight
    float* column = keys + token / kPanel * kPanel * head_size + token % kPanel;
    for (int i = 0; i < head_size; ++i) column[i * kPanel] = job.keys[from * job.in_stride + i];
  }
  for (int start = 0; start < head_size; start += kPanel) {
    for (int token = 0; token < job.tokens; ++token) {
      const float* value = job.values + token * job.in_stride + start;
      float* line = values + size_t(start) * job.tokens + token * kPanel;
      const int count = least(kPanel, head_size - start);
      if (count == kPanel) {
        UNROLLED for (int i = 0; i < kPanel; i += kLanes) store(line + i, load(value + i));
      } else {
        for (int i = 0; i < kPanel; ++i) line[i] = i < count ? value[i] : 0;
      }
    }
  }
}

void attend_to_all(const EncoderAttentionJob& job, float* scratch) {
  const int head_size = job.head_size, padded = round_up(head_size, kPanel), span = round_up(job.tokens, kPanel);
  const size_t stride = span + 16;  // so that rows fall into different cache sets
  float *keys = scratch, *values = keys + size_t(span) * padded, *sums = values + size_t(span) * padded;
  float *scores = sums + kEncoderQueries * padded, totals[kEncoderQueries];
  auto bytes = [](const float* numbers) { return reinterpret_cast<const char*>(numbers); };
  pack_head(job, keys, values);

  for (int first = 0; first < job.tokens; first += kEncoderQueries) {
    const int rows = least(kEncoderQueries, job.tokens - first);
    const char* queries = bytes(job.queries + first * job.in_stride);
    for (int key = 0; key < span; key += kPanel) {
      const char* panel = bytes(keys + size_t(key) * head_size);
      multiply_rows<Float32>(rows, {panel, head_size, queries, 4 * job.in_stride, scores + key, stride, false}, panel);
    }
    for (int row = 0; row < rows; ++row) {
      float* line = scores + row * stride;
      if (job.bias) add_scaled(job.bias - (first + row), 1 / job.scale, job.tokens, line);
      for (int i = job.tokens; i < span; ++i) line[i] = -__builtin_inff();
      totals[row] = exponentials(line, maximum(line, span), job.scale, span, line);
    }
    for (int start = 0; start < padded; start += kPanel) {
      const char* panel = bytes(values + size_t(start) * job.tokens);
      multiply_rows<Float32>(rows, {panel, job.tokens, bytes(scores), 4 * stride, sums + start, size_t(padded), false},
                             panel);
    }
    for (int row = 0; row < rows; ++row) {
      const float share = 1 / totals[row];
      float* out = job.out + (first + row) * job.out_stride;
      for (int i = 0; i < head_size; ++i) out[i] = sums[row * padded + i] * share;
    }
  }
}

}  // namespace
}  // namespace tideloop
