// The kernels of one instruction set, as a table of functions. None of them starts threads.
#pragma once

#include "layout.h"

namespace tideloop {

constexpr int kMaxPanelRows = 192;
constexpr int kStreams = 3;

enum class Epilogue {
  store,
  add,               // to what is there: the residual
  gate,              // silu(first 16 columns) * last 16 columns
  gate_to_bfloat16,  // the same, as `encode` would leave it
};

// The room that one panel takes in a row of output.
LOCAL int output_floats(Epilogue epilogue) {
  return epilogue == Epilogue::gate ? kPanel / 2 : epilogue == Epilogue::gate_to_bfloat16 ? kPanel / 4 : kPanel;
}

struct Region {
  const char* start;
  size_t bytes;
};

// Up to kMaxPanelRows rows times one panel, or one row times kStreams panels.
struct PanelJob {
  Format format;
  Epilogue epilogue;
  const char* panel;
  const float* bias;  // from the panel's first column, or null
  int spacing;        // in panels, from one of the kStreams to the next; 0 for one panel
  int inputs;
  int rows;
  const float* in;  // as `encode` left it, for formats that need that
  size_t in_stride;
  float* out;
  size_t out_stride;
  Region read_ahead;  // the next layer's keys and values, fetched if the rows leave time for it
};

// One KV head of one layer, in any block.
struct HeadCache {
  Format format;
  int head_size;
  char* base;
  size_t block_bytes;
};

// Consecutive tokens of one sequence, for all the query heads that share a KV head.
struct AttentionJob {
  HeadCache cache;
  const int32_t* blocks;
  int group;
  int window;  // 0 for none
  int first_position;
  int tokens;
  const float* queries;
  size_t query_stride;
  float* out;
  size_t out_stride;
  float* scratch;  // of attention_scratch() floats
};

LOCAL size_t attention_scratch(int rows, int head_size, int positions) {
  return size_t(rows) * (2 * round_up(head_size, kPanel) + round_up(positions, kPanel) + 17);
}

enum class Amount { count, sum };

struct Kernels {
  int tile_rows;
  bool encodes_bfloat16;  // int8 always needs `encode`
  // Rewrites a row in place, as the multiplier of `format` takes it.
  void (*encode)(Format format, float* row, int size);
  void (*multiply_panel)(const PanelJob& job);
  void (*rms_norm)(const float* in, const float* weight, float epsilon, int size, float* out);
  void (*rotate)(float* head, const float* cos, const float* sin, int head_size);
  // `is_last` says that this step does not fill the next slot.
  void (*write_cache)(const HeadCache& cache, int block, int slot, bool is_last, const float* key, const float* value);
  void (*attend)(const AttentionJob& job);
  // The rest take a size that is a multiple of 32.
  bool (*all_finite)(const float* values, int size);
  float (*maximum)(const float* values, int size);
  // How many of the values are at least `floor`, or their sum.
  float (*amount_from)(float floor, Amount amount, const float* values, int size);
  // out = exp((in - shift) * scale), and returns the sum.
  float (*exponentials)(const float* in, float shift, float scale, int size, float* out);
};

extern const Kernels portable, avx512_emulated, avx2, avx512_vnni, avx512;

}  // namespace tideloop
