// Paged attention. A block's keys and values are read once for all the queries of a job.
//
// Segments start at fixed positions and are merged in order, and a masked position adds an exact zero. So a
// token gets the same bits as a lone decode and inside any prefill chunk, on any number of threads.
#pragma once

#include "../kernels.h"
#include "rowwise.h"
#include "tile.h"

namespace tideloop {
namespace {

template <class T, class Convert>
INLINE void write_token(const HeadCache& cache, char* head, int slot, const float* key, const float* value,
                        Convert convert) {
  T* keys = reinterpret_cast<T*>(head) + slot;
  T* values = reinterpret_cast<T*>(head + key_bytes(cache.format, cache.head_size)) + slot * kPanel;
  for (int i = 0; i < cache.head_size; ++i) keys[i * kBlockTokens] = convert(key[i]);
  for (int start = 0; start < cache.head_size; start += kPanel) {
    const int count = least(kPanel, cache.head_size - start);
    for (int i = 0; i < count; ++i) values[start * kBlockTokens + i] = convert(value[start + i]);
  }
}

// In bfloat16, a key is paired along the head, and a value with the next token's.
INLINE void write_paired_token(char* head, int head_size, int slot, bool is_last, const float* key,
                               const float* value) {
  uint32_t* keys = reinterpret_cast<uint32_t*>(head) + slot;
  uint16_t* values = reinterpret_cast<uint16_t*>(head + key_bytes(Format::bfloat16, head_size)) + slot / 2 * 2 * kPanel;
  for (int start = 0; start < head_size; start += kLanes) {
    const int count = least(kLanes, head_size - start);
    uint32_t pairs[kLanes / 2];
    uint16_t narrow[kLanes];
    narrow_bfloat16(pairs, load(key + start));
    narrow_bfloat16(narrow, load(value + start));
    for (int i = 0; i < count / 2; ++i) keys[(start / 2 + i) * kBlockTokens] = pairs[i];
    uint16_t* to = values + start / kPanel * kPanel * kBlockTokens + start % kPanel * 2;
    if (is_last && slot % 2 == 0) {  // the empty half of the pair is multiplied too, and may hold an old NaN
      for (int i = 0; i < count; ++i) to[2 * i] = narrow[i], to[2 * i + 1] = 0;
    } else {
      for (int i = 0; i < count; ++i) to[2 * i + slot % 2] = narrow[i];
    }
  }
}

void write_cache(const HeadCache& cache, int block, int slot, bool is_last, const float* key, const float* value) {
  char* head = cache.base + block * cache.block_bytes;
  if (cache.format == Format::bfloat16) {
    write_paired_token(head, cache.head_size, slot, is_last, key, value);
  } else if (cache.format == Format::float32) {
    write_token<float>(cache, head, slot, key, value, [](float x) { return x; });
  } else {
    write_token<uint16_t>(cache, head, slot, key, value, [](float x) { return narrow_float16(x); });
  }
}

INLINE float* partials_of(const AttentionJob& job, int segment) {
  return job.partials + (segment - first_segment(job)) * partial_floats(job.tokens * job.group, job.cache.head_size);
}

template <class M>
void attend_as(const AttentionJob& job, int segment, float* scratch) {
  constexpr bool kEncoded = M::kInputs == 2;  // queries and scores become bfloat16 too
  constexpr int kNumberBytes = M::kColumnBytes / M::kInputs;
  const HeadCache& cache = job.cache;
  const int rows = job.tokens * job.group, head_size = cache.head_size, padded = round_up(head_size, kPanel);
  const int end = least(job.first_position + job.tokens, (segment + 1) * kSegment);
  const int first_block = most(first_visible(job.first_position, job.window), segment * kSegment) / kBlockTokens;
  const int blocks = ceil_div(end, kBlockTokens) - first_block;
  const int origin = first_block * kBlockTokens, span = blocks * kBlockTokens;
  const size_t stride = span + 16;  // so that rows fall into different cache sets
  const size_t values_offset = key_bytes(cache.format, head_size), partial_stride = partial_floats(1, head_size);
  float *queries = scratch, *scores = queries + rows * padded, *partials = partials_of(job, segment);
  auto head_in = [&](int block) { return cache.base + job.blocks[first_block + block] * cache.block_bytes; };
  const bool is_last = segment + 1 == end_segment(job);

  for (int row = 0; row < rows; ++row) {
    const float* query = job.queries + row / job.group * job.query_stride + row % job.group * head_size;
    __builtin_memcpy(queries + row * padded, query, head_size * sizeof(float));
    if (kEncoded) encode_bfloat16(queries + row * padded, head_size);
  }
  for (int block = 0; block < blocks; ++block) {
    Product product{head_in(block),
                    head_size / M::kInputs,
                    reinterpret_cast<char*>(queries),
                    4 * size_t(padded),
                    scores + block * kBlockTokens,
                    stride,
                    false};
    multiply_rows<M>(rows, product, block + 1 < blocks ? head_in(block + 1) : head_in(0) + values_offset);
  }

  for (int row = 0; row < rows; ++row) {
    float* line = scores + row * stride;
    const int position = job.first_position + row / job.group;
    if (job.soft_cap) soft_cap(line, job.soft_cap / job.scale, span);
    // Overwritten, not added to: unused slots may hold another request's NaN.
    for (int i = 0; i < least(span, first_visible(position, job.window) - origin); ++i) line[i] = -__builtin_inff();
    for (int i = most(0, position + 1 - origin); i < span; ++i) line[i] = -__builtin_inff();
    float* summary = partials + row * partial_stride + padded;
    summary[0] = maximum(line, span);
    summary[1] = exponentials(line, summary[0], job.scale, span, line);
    if (kEncoded) encode_bfloat16(line, span);
  }

  for (int block = 0; block < blocks; ++block) {
    const int filled = least(kBlockTokens, end - origin - block * kBlockTokens);
    for (int column = 0; column < padded; column += kPanel) {
      const size_t offset = values_offset + column * kBlockTokens * kNumberBytes;
      Product product{head_in(block) + offset,
                      ceil_div(filled, M::kInputs),
                      reinterpret_cast<char*>(scores) + block * kBlockTokens / M::kInputs * M::kInputBytes,
                      4 * stride,
                      partials + column,
                      partial_stride,
                      block > 0};
      const bool keys_follow = block + 1 == blocks && !is_last;
      const char* next = keys_follow ? head_in(blocks) - values_offset : head_in(least(block + 1, blocks - 1));
      multiply_rows<M>(rows, product, next + offset);
    }
  }
}

void attend(const AttentionJob& job, int segment, float* scratch) {
  if constexpr (kHasBfloat16Dot) {
    if (job.cache.format == Format::bfloat16) return attend_as<Bfloat16Dot>(job, segment, scratch);
  }
  (job.cache.format == Format::float32 ? attend_as<Float32> : attend_as<Float16>)(job, segment, scratch);
}

void merge_segments(const AttentionJob& job) {
  const int head_size = job.cache.head_size, padded = round_up(head_size, kPanel);
  for (int row = 0; row < job.tokens * job.group; ++row) {
    // Only the segments that this row sees: what it has in the others is not a number.
    const int position = job.first_position + row / job.group;
    const int first = first_visible(position, job.window) / kSegment, last = position / kSegment;
    auto partial = [&](int segment) { return partials_of(job, segment) + partial_floats(row, head_size); };
    float* sum = partial(first);
    float best = sum[padded], total = sum[padded + 1];
    for (int segment = first + 1; segment <= last; ++segment) {
      const float *next = partial(segment), lead = (next[padded] - best) * job.scale;
      const float fade = exponential(splat(lead > 0 ? -lead : lead))[0];
      const float old_share = lead > 0 ? fade : 1, new_share = lead > 0 ? 1 : fade;
      for (int i = 0; i < head_size; ++i) sum[i] = sum[i] * old_share + next[i] * new_share;
      total = total * old_share + next[padded + 1] * new_share;
      best = lead > 0 ? next[padded] : best;
    }
    if (job.sinks) {
      const float lead = job.sinks[row % job.group] - best * job.scale;
      total += exponential(splat(lead > 80 ? 80 : lead))[0];
    }
    float* out = job.out + row / job.group * job.out_stride + row % job.group * head_size;
    const float share = 1 / total;
    for (int i = 0; i < head_size; ++i) out[i] = sum[i] * share;
  }
}

}  // namespace
}  // namespace tideloop
