// How weights, keys and values lie in memory. It is the same for every instruction set.
//
// A matrix is a run of panels of 32 output columns. A panel is a run of steps along the inputs:
//
//   float32, float16   [input][column]
//   bfloat16           [input / 2][column][2]
//   int8               per group of 128 inputs: a float scale per column, then [input / 2][column][2]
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

enum class Format { float32, float16, bfloat16, int8 };

constexpr int kPanel = 32;
constexpr int kBlockTokens = kPanel;
constexpr int kGroup = 128;
constexpr int kScaleBytes = kPanel * sizeof(float);
constexpr int kGroupBytes = kScaleBytes + kGroup * kPanel;

LOCAL constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
LOCAL constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }
LOCAL constexpr int least(int a, int b) { return a < b ? a : b; }
LOCAL constexpr int most(int a, int b) { return a > b ? a : b; }

LOCAL constexpr size_t element_bytes(Format format) {
  return format == Format::float32 ? 4 : format == Format::int8 ? 1 : 2;
}

LOCAL constexpr size_t panel_bytes(Format format, int inputs) {
  size_t scales = format == Format::int8 ? size_t(ceil_div(inputs, kGroup)) * kScaleBytes : 0;
  return scales + size_t(round_up(inputs, 2)) * kPanel * element_bytes(format);
}

// One KV head's part of a block: its keys, then its values.
LOCAL constexpr size_t key_bytes(Format format, int head_size) { return panel_bytes(format, head_size); }
LOCAL constexpr size_t head_bytes(Format format, int head_size) {
  return key_bytes(format, head_size) + ceil_div(head_size, kPanel) * panel_bytes(format, kBlockTokens);
}

}  // namespace tideloop
