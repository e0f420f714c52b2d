// Rows of activations times one panel of weights.
#pragma once

#include <type_traits>

#include "../kernels.h"
#include "byte_tile.h"
#include "lora.h"
#include "rowwise.h"
#include "tile.h"

namespace tideloop {
namespace {

// How much of a panel all rows pass over before the next part, so that it stays in cache.
constexpr int kChunkBytes = 128 * 1024;

// An encoded row has, for each group of inputs, an InputHeader and then the int16 values.
void encode_int16(float* row, int size, int group) {
  char* out = reinterpret_cast<char*>(row);
  for (int start = 0; start < size; start += group, out += sizeof(InputHeader) + group * sizeof(int16_t)) {
    const int count = least(group, round_up(size - start, kLanes > 8 ? kLanes : 8));
    Floats largest{}, poison{};
    for (int i = 0; i < count; i += kLanes) {
      Floats values = load(row + start + i);
      largest = larger(largest, larger(values, -values));
      poison += values * 0.0f;  // integers cannot carry a NaN, so the scale must
    }
    const float limit = largest_lane(largest), factor = limit > 1e-30f ? 32767 / limit : 0;
    int16_t values[kGroup];
    int sum = 0;
    for (int i = 0; i < count; ++i) sum += values[i] = int16_t(bits_of(row[start + i] * factor + kRounder));
    const float scale = limit / 32767 + sum_lanes(poison);
    store(out, InputHeader{scale, sum * scale});
    __builtin_memcpy(out + sizeof(InputHeader), values, count * sizeof(int16_t));
  }
}

void encode(Storage storage, float* row, int size) {
  if (takes_int16(storage.format)) return encode_int16(row, size, storage.group);
  with_format(storage.format, [&]<Format F>() {
    if constexpr (F == Format::bfloat16) encode_bfloat16(row, size);
    if constexpr (takes_int8(F)) encode_int8<F>(row, size);
  });
}

template <class M>
void multiply_chunks(const PanelJob& job, float* sums) {
  constexpr int kStepBytes = kPanel * M::kColumnBytes;
  const int chunk_steps = M::kScaled ? job.storage.group / M::kInputs : kChunkBytes / kStepBytes;
  const int steps = ceil_div(job.inputs, M::kInputs), header = M::kScaled ? header_bytes(job.storage) : 0;
  const size_t apart = job.spacing * panel_bytes(job.storage, job.inputs);
  Product product{job.panel, 0, reinterpret_cast<const char*>(job.in), 4 * job.in_stride, sums, kPanel, false};
  product.has_offsets = job.storage.has_offsets;
  for (int done = 0; done < steps; done += chunk_steps) {
    product.weights += header;
    product.in += kTakesInt16<M> * sizeof(InputHeader);
    product.steps = least(chunk_steps, steps - done);
    const int bytes = product.steps * kStepBytes;
    const char* next_chunk = done + chunk_steps < steps ? product.weights + bytes : job.next_panel;
    const char* upcoming = job.rows > 1 ? next_chunk : product.weights + kStreamingDistance;
    // A tile fetches only as many bytes as it has levels.
    for (int stream = 0; stream < (job.spacing ? kStreams : 1); ++stream) {
      for (int line = 0; line < header; line += 64) __builtin_prefetch(upcoming + stream * apart + bytes + line, 0, 2);
    }
    if (job.spacing) {
      multiply_streams<M>(product, apart, upcoming);
    } else {
      multiply_rows<M>(job.rows, product, upcoming, done ? Region{} : job.read_ahead);
    }
    product.weights += bytes;
    product.in += product.steps * M::kInputBytes;
    product.accumulate = true;
  }
}

INLINE Floats activate(const Activation& activation, Floats gate, Floats up) {
  const Floats limit = splat(activation.limit);
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : larger(-limit, up);
  const Floats logit = gate * (activation.slope + activation.cubic * gate * gate);
  return gate / (1.0f + exponential(-larger(splat(-80.0f), logit))) * (up + activation.up_offset);
}

INLINE void finish_row(const PanelJob& job, int panel, int row, float* sums) {
  float* out = job.out + row * job.out_stride + panel * output_floats(job.epilogue);
  if (job.bias) {
    for (int i = 0; i < kPanel; i += kLanes) store(sums + i, load(sums + i) + load(job.bias + panel * kPanel + i));
  }
  if (job.epilogue == Epilogue::gate || job.epilogue == Epilogue::gate_to_bfloat16) {
    for (int i = 0; i < kPanel / 2; i += kLanes) {
      const Floats gated = activate(job.activation, load(sums + i), load(sums + kPanel / 2 + i));
      job.epilogue == Epilogue::gate ? store(out + i, gated) : narrow_bfloat16(out + i / 2, gated);
    }
  } else {
    const bool add = job.epilogue == Epilogue::add;
    for (int i = 0; i < kPanel; i += kLanes) store(out + i, add ? load(out + i) + load(sums + i) : load(sums + i));
  }
}

void multiply_panel(const PanelJob& shared) {
  const PanelJob job = shared;  // a copy, which the stores below cannot alias
  alignas(64) float sums[kMaxPanelRows * kPanel];
  for (int row = 0; row < job.rows; ++row) {  // the outputs arrive while the product runs
    const float* out = job.out + row * job.out_stride;
    for (int i = 0; i < output_floats(job.epilogue); i += 16) __builtin_prefetch(out + i, 1, 2);
  }
  using Bfloat16 = std::conditional_t<kHasBfloat16Dot, Bfloat16Dot, WidenedBfloat16>;
  with_format(job.storage.format, [&]<Format F>() {
    if constexpr (F == Format::float32) multiply_chunks<Float32>(job, sums);
    if constexpr (F == Format::float16) multiply_chunks<Float16>(job, sums);
    if constexpr (F == Format::bfloat16) multiply_chunks<Bfloat16>(job, sums);
    if constexpr (F == Format::float8) multiply_chunks<Float8>(job, sums);
    if constexpr (F == Format::float4) multiply_chunks<Float4>(job, sums);
    if constexpr (F == Format::w4a16) multiply_chunks<Int4>(job, sums);
    if constexpr (F == Format::int8) multiply_chunks<Int8>(job, sums);
    if constexpr (takes_int8(F)) multiply_bytes<F>(job, sums);
  });
  for (int i = 0; job.lora && i < (job.spacing ? kStreams : 1); ++i) {
    add_lora(job, job.panel_index + i * job.spacing, sums + i * kPanel);
  }
  for (int row = 0; row < job.rows; ++row) finish_row(job, 0, row, sums + row * kPanel);
  for (int i = 1; job.spacing && i < kStreams; ++i) finish_row(job, i * job.spacing, 0, sums + i * kPanel);
}

}  // namespace
}  // namespace tideloop
