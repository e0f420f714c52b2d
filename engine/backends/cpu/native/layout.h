// How weights, keys and values lie in memory. It is the same for every instruction set.
//
// A matrix is a run of panels of 32 output columns. A panel is a run of steps along the inputs:
//
//   float32, float16   [input][column]
//   bfloat16           [input / 2][column][2]
//   int8               per group of 128 inputs: a float scale per column, then [input / 2][column][2]
//   w8a8               per group of 64: a bfloat16 scale per column, then 16 lines of [column][4 inputs]
//   int4               per group of 32: such scales, then 4 lines, each with two steps in its low and high nibbles
//   int5               as int4, then a line whose bit s is the fifth bit of step s
//
// The last three are unsigned, around a zero point. The scales of columns c and c + 16 share a word.
//
// A KV block holds 32 tokens, so one head's keys are a panel with a column per token, and its
// values are panels with an input per token. One tile kernel therefore serves all products.
#pragma once

#include <cstddef>
#include <cstdint>

// Everything in a header that kernels include has internal linkage. Otherwise the linker could
// pick a copy compiled for AVX-512 and hand it to code that must run anywhere.
#define LOCAL static inline

namespace tideloop {

enum class Format { float32, float16, bfloat16, int8, w8a8, int4, int5 };

constexpr int kPanel = 32;
constexpr int kBlockTokens = kPanel;
constexpr int kGroup = 128;
constexpr int kScaleBytes = kPanel * sizeof(float);
constexpr int kShortScaleBytes = kPanel * 2, kLineBytes = kPanel * 4;

LOCAL constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
LOCAL constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
LOCAL constexpr int least(int a, int b) { return a < b ? a : b; }
LOCAL constexpr int most(int a, int b) { return a > b ? a : b; }

LOCAL constexpr bool is_float(Format format) { return format < Format::int8; }
LOCAL constexpr bool takes_int8(Format format) { return format > Format::int8; }  // as its inputs

LOCAL constexpr int weight_bits(Format format) {
  constexpr int kBits[] = {32, 16, 16, 8, 8, 4, 5};
  return kBits[int(format)];
}

LOCAL constexpr int zero_point(Format format) { return takes_int8(format) ? 1 << (weight_bits(format) - 1) : 0; }
LOCAL constexpr int group_size(Format format) { return format == Format::w8a8 ? 64 : takes_int8(format) ? 32 : kGroup; }
LOCAL constexpr int group_bytes(Format format) {
  return kShortScaleBytes + group_size(format) * kPanel * weight_bits(format) / 8;
}

LOCAL constexpr size_t panel_bytes(Format format, int inputs) {
  const size_t groups = ceil_div(inputs, group_size(format));
  if (takes_int8(format)) return groups * group_bytes(format);
  return (is_float(format) ? 0 : groups * kScaleBytes) + size_t(round_up(inputs, 2)) * kPanel * weight_bits(format) / 8;
}

// Calls the task with the format as its template argument.
template <int Index = 0, class Task>
LOCAL void with_format(Format format, const Task& task) {
  if (format == Format(Index)) return task.template operator()<Format(Index)>();
  if constexpr (Format(Index) != Format::int5) with_format<Index + 1>(format, task);
}

// One KV head's part of a block: its keys, then its values.
LOCAL constexpr size_t key_bytes(Format format, int head_size) { return panel_bytes(format, head_size); }
LOCAL constexpr size_t head_bytes(Format format, int head_size) {
  return key_bytes(format, head_size) + ceil_div(head_size, kPanel) * panel_bytes(format, kBlockTokens);
}

}  // namespace tideloop
