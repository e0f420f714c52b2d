#include "matrix.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "numbers.h"

namespace tideloop {

// The rows that pass over all panels together should stay in a core's own cache.
constexpr int kRowBlockBytes = 288 * 1024;
constexpr int kMinRowBlock = 48, kRowsForOwnBlock = 64;

static inline float read_number(Format format, const void* at) {
  if (format == Format::float32) return *static_cast<const float*>(at);
  const uint16_t half = *static_cast<const uint16_t*>(at);
  return format == Format::float16 ? from_float16(half) : from_bfloat16(half);
}

static inline void write_number(Format format, void* at, float value) {
  if (format == Format::float32) {
    *static_cast<float*>(at) = value;
  } else {
    *static_cast<uint16_t*>(at) = format == Format::float16 ? to_float16(value) : to_bfloat16(value);
  }
}

inline char* Matrix::element(int column, int input) const {
  char* panel = data_ + column / kPanel * panel_bytes(format_, inputs_);
  const bool paired = format_ == Format::bfloat16 || format_ == Format::int8;
  const size_t lane = column % kPanel, i = input;
  const size_t index = paired ? (i / 2 * kPanel + lane) * 2 + i % 2 : i * kPanel + lane;
  return panel + index * element_bytes(format_) + (format_ == Format::int8 ? (i / kGroup + 1) * kScaleBytes : 0);
}

inline float* Matrix::scale(int column, int input) const {
  char* panel = data_ + column / kPanel * panel_bytes(format_, inputs_);
  return reinterpret_cast<float*>(panel + size_t(input / kGroup) * kGroupBytes) + column % kPanel;
}

void Matrix::write_column(int column, const float* values) {
  // A local copy of the shape, which the stores below cannot alias.
  const Matrix self(format_, outputs_, inputs_, data_);
  if (self.format_ != Format::int8) {
    for (int i = 0; i < self.inputs_; ++i) write_number(self.format_, self.element(column, i), values[i]);
    return;
  }
  for (int start = 0; start < self.inputs_; start += kGroup) {
    const int end = least(start + kGroup, self.inputs_);
    uint32_t largest = 0;  // as bits, in which a NaN is the largest and so reaches the scale
    for (int i = start; i < end; ++i) largest = std::max(largest, bits_of(values[i]) & 0x7fffffff);
    const float limit = float_of(largest), factor = limit > 1e-30f ? 127 / limit : 0;
    *self.scale(column, start) = limit / 127;
    for (int i = start; i < end; ++i) *self.element(column, i) = char(std::lrintf(values[i] * factor));
  }
}

void Matrix::read_column(int column, float* out) const {
  for (int i = 0; i < inputs_; ++i) {
    const char* at = element(column, i);
    out[i] = format_ == Format::int8 ? int8_t(*at) * *scale(column, i) : read_number(format_, at);
  }
}

void Matrix::pack(Machine& machine, const Linear& source, int first_column, bool interleave) {
  constexpr int kHalf = kPanel / 2;
  auto column_of = [&](int row) { return first_column + (interleave ? row / kHalf * kPanel + row % kHalf : row); };
  if (source.inputs != inputs_ || column_of(source.outputs - 1) >= outputs_) {
    throw std::invalid_argument("a weight matrix has the wrong shape");
  }
  if (source.bias) {
    bias_.resize(round_up(outputs_, kPanel));
    for (int row = 0; row < source.outputs; ++row) bias_[column_of(row)] = source.bias[row];
  }
  Rows scratch(inputs_);
  scratch.reserve(machine.pool.size());
  machine.pool.run(ceil_div(source.outputs, kPanel), [&](int task, int thread) {
    const auto [format, outputs, inputs, data, bias] = source;
    float* values = scratch[thread];
    for (int row = task * kPanel; row < least(outputs, (task + 1) * kPanel); ++row) {
      const char* from = static_cast<const char*>(data) + size_t(row) * inputs * element_bytes(format);
      for (int i = 0; i < inputs; ++i) values[i] = read_number(format, from + i * element_bytes(format));
      write_column(column_of(row), values);
    }
  });
}

void Matrix::encode(const Kernels& kernels, float* row) const {
  std::fill(row + inputs_, row + round_up(inputs_, kPanel), 0.0f);
  if (is_encoded(kernels)) kernels.encode(format_, row, inputs_);
}

void Matrix::encode(Machine& machine, const Rows& in, int rows) const {
  if (!is_encoded(machine.kernels) && inputs_ % 2 == 0) return;
  machine.for_each_row(rows, [&](int row) { encode(machine.kernels, in[row]); });
}

void Matrix::multiply(Machine& machine, const Rows& in, int rows, Epilogue epilogue, const Rows& out) const {
  const Kernels& kernels = machine.kernels;
  const int limit = std::clamp(kRowBlockBytes / (inputs_ * (is_encoded(kernels) ? 2 : 4)), kMinRowBlock, kMaxPanelRows);
  const int panels = ceil_div(outputs_, kPanel), threads = machine.pool.size();
  // Given enough rows, each thread has blocks of its own, so that a row stays on one core from kernel to kernel.
  const int blocks = round_up(ceil_div(rows, limit), rows >= kRowsForOwnBlock * threads ? threads : 1);
  const int block_rows = round_up(ceil_div(rows, blocks), kernels.tile_rows);
  // A lone row takes panel i with panels i + spacing and so on, for an equal number of i on each thread.
  const int spacing = rows == 1 ? panels / kStreams / threads * threads : 0;
  const int tasks = panels - (kStreams - 1) * spacing;
  const size_t bytes = panel_bytes(format_, inputs_);
  machine.pool.run(ceil_div(rows, block_rows) * tasks, [&](int task, int thread) {
    const int index = task % tasks, first = task / tasks * block_rows;
    const int panel = index < spacing ? index : index + (kStreams - 1) * spacing;
    kernels.multiply_panel({format_, epilogue, data_ + panel * bytes, bias_.empty() ? nullptr : &bias_[panel * kPanel],
                            index < spacing ? spacing : 0, inputs_, least(block_rows, rows - first), in[first],
                            in.stride, out[first] + panel * output_floats(epilogue), out.stride,
                            machine.read_ahead.take(thread)});
  });
}

}  // namespace tideloop
