// How weights, keys and values lie in memory. It is the same for every instruction set.
//
// A matrix is a run of panels of 32 output columns. A panel is a run of steps along the inputs:
//
//   float32, float16   [input][column]
//   bfloat16           [input / 2][column][2]
//   int8, float8       per group of up to 128 inputs: any float offset per column, a float scale per column,
//                      then [input / 2][column][2]
//   w4a16, float4      such groups of [input / 8][column], with a word's even inputs in its low half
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

enum class Format { float32, float16, bfloat16, float8, float4, w4a16, int8, w8a8, int4, int5 };

constexpr int kPanel = 32;
constexpr int kBlockTokens = kPanel;
constexpr int kGroup = 128;
constexpr int kScaleBytes = kPanel * sizeof(float);
constexpr int kShortScaleBytes = kPanel * 2, kLineBytes = kPanel * 4;

LOCAL constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
LOCAL constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
LOCAL constexpr int least(int a, int b) { return a < b ? a : b; }
LOCAL constexpr int most(int a, int b) { return a > b ? a : b; }

LOCAL constexpr bool is_float(Format format) { return format < Format::float8; }  // with no scales
// As its inputs.
LOCAL constexpr bool takes_int8(Format format) { return format > Format::int8; }
LOCAL constexpr bool takes_int16(Format format) { return format > Format::float8 && !takes_int8(format); }
// Only a checkpoint's own levels can fill these.
LOCAL constexpr bool is_stored_only(Format format) { return !is_float(format) && format < Format::int8; }

LOCAL constexpr int weight_bits(Format format) {
  constexpr int kBits[] = {32, 16, 16, 8, 4, 4, 8, 8, 4, 5};
  return kBits[int(format)];
}

LOCAL constexpr int zero_point(Format format) { return takes_int8(format) ? 1 << (weight_bits(format) - 1) : 0; }
LOCAL constexpr int group_size(Format format) { return format == Format::w8a8 ? 64 : takes_int8(format) ? 32 : kGroup; }
LOCAL constexpr int group_bytes(Format format) {
  return kShortScaleBytes + group_size(format) * kPanel * weight_bits(format) / 8;
}

// A format, with what a checkpoint's own levels may vary. A weight is its level times the scale, plus the offset.
struct Storage {
  Format format;
  int group = kGroup;  // 16, 32, 64 or 128
  bool has_offsets = false;
};

LOCAL constexpr bool operator==(Storage a, Storage b) {
  return a.format == b.format && a.group == b.group && a.has_offsets == b.has_offsets;
}

// What a group has before its levels.
LOCAL constexpr int header_bytes(Storage storage) {
  return is_float(storage.format) ? 0 : (1 + storage.has_offsets) * kScaleBytes;
}

LOCAL constexpr size_t panel_bytes(Storage storage, int inputs) {
  const Format format = storage.format;
  if (takes_int8(format)) return size_t(ceil_div(inputs, group_size(format))) * group_bytes(format);
  const size_t groups = is_float(format) ? 0 : ceil_div(inputs, storage.group), bits = weight_bits(format);
  return groups * header_bytes(storage) + round_up(inputs, bits == 4 ? 8 : 2) * bits * kPanel / 8;
}

LOCAL constexpr size_t panel_bytes(Format format, int inputs) { return panel_bytes(Storage{format}, inputs); }

// The 4-bit floats, doubled so that they are integers.
constexpr int8_t kFloat4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
// An 8-bit float with four bits of exponent is read as the float16 with these bits, which is 256 times smaller.
constexpr uint16_t kFloat8Bits = 0xbf80;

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
