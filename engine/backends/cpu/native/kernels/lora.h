// The small products of LoRA adapters, a strip at a time.
#pragma once

#include "../kernels.h"
#include "tile.h"

namespace tideloop {
namespace {

constexpr int kStripVectors = kStrip / kLanes;
constexpr int kStripRows = least(8, kAccumulators / kStripVectors);

template <class M, int Rows = kStripRows>
INLINE void add_strip_tile(int rows, const Strip& strip, const float* in, size_t in_stride, float* out,
                           size_t out_stride) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return add_strip_tile<M, Rows - 1>(rows, strip, in, in_stride, out, out_stride);
  }
  Floats sums[Rows][kStripVectors];
  UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kStripVectors; ++v) sums[r][v] =
      load(out + r * out_stride + v * kLanes);
  const char *weights = strip.weights, *first = reinterpret_cast<const char*>(in + strip.first_input);
  const char* end = first + strip.inputs * M::kInputBytes;
  for (Inputs<Rows> inputs(first, 4 * in_stride); inputs.row(0) != end; inputs.advance(M::kInputBytes)) {
    __builtin_prefetch(weights + 2 * kStreamingDistance, 0, 2);  // an adapter's strips follow each other
    multiply_step<M>(weights, 0, inputs, sums);
    weights += kStrip * M::kColumnBytes;
  }
  UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kStripVectors; ++v)
      store(out + r * out_stride + v * kLanes, sums[r][v]);
}

void add_strip(Format format, const Strip& strip, int rows, const float* in, size_t in_stride, float* out,
               size_t out_stride) {
  for (; rows > 0; rows -= kStripRows, in += kStripRows * in_stride, out += kStripRows * out_stride) {
    if (format == Format::float32) add_strip_tile<Float32>(rows, strip, in, in_stride, out, out_stride);
    if (format == Format::float16) add_strip_tile<Float16>(rows, strip, in, in_stride, out, out_stride);
  }
}

// Adds to the sums of one panel.
void add_lora(const PanelJob& job, int panel, float* sums) {
  const LoraProduct& lora = *job.lora;
  for (int i = 0; i < lora.count; ++i) {
    const LoraRun& run = lora.runs[i];
    const int first = most(run.first_row, job.first_row);
    const int rows = least(run.first_row + run.rows, job.first_row + job.rows) - first;
    for (int column = 0; rows > 0 && column < kPanel; column += kStrip) {
      add_strip(lora.format, run.strips[(panel * kPanel + column) / kStrip], rows, lora.in + first * lora.in_stride,
                lora.in_stride, sums + (first - job.first_row) * kPanel + column, kPanel);
    }
  }
}

}  // namespace
}  // namespace tideloop
