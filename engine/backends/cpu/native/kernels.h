// The kernels of one instruction set, as a table of functions. None of them starts threads.
#pragma once

#include "layout.h"

namespace tideloop {

constexpr int kMaxPanelRows = 192;
constexpr int kStreams = 3;

// As in models/architecture.py.
struct Activation {
  float slope, cubic, limit, up_offset;
  bool operator==(const Activation&) const = default;
};

enum class Epilogue {
  store,
  add,               // to what is there: the residual
  gate,              // the first 16 columns are the gate of the last 16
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

// Columns of an adapter's matrix, as [input][column], without the inputs at either end for which all are zero.
// It is half a panel wide, as a rank is often 16, and the halves of a gated panel belong to different modules.
constexpr int kStrip = kPanel / 2;
struct Strip {
  const char* weights;
  int first_input, inputs;
};

// Rows of a step that share an adapter, and the strips of one of its matrices.
struct LoraRun {
  const Strip* strips;
  int first_row, rows;
};

struct LoraProduct {
  Format format;
  const LoraRun* runs;
  int count;
  const float* in;  // for each row of the step, its input times its adapter's `down`
  size_t in_stride;
};

// Up to kMaxPanelRows rows times one panel, or one row times kStreams panels.
struct PanelJob {
  Storage storage;
  Epilogue epilogue;
  Activation activation;
  const char* panel;
  const char* next_panel;  // that this thread is likely to take, fetched meanwhile
  const float* bias;       // from the panel's first column, or null
  int spacing;             // in panels, from one of the kStreams to the next; 0 for one panel
  int inputs;
  int rows;
  const float* in;  // as `encode` left it, for formats that need that
  size_t in_stride;
  float* out;
  size_t out_stride;
  Region read_ahead;           // the next layer's keys and values, fetched if the rows leave time for it
  const LoraProduct* lora;     // or null
  int first_row, panel_index;  // in the step and in the matrix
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
  float scale;
  float soft_cap;      // 0 for none
  const float* sinks;  // of the group's heads, or null
  int first_position;
  int tokens;
  const float* queries;
  size_t query_stride;
  float* out;
  size_t out_stride;
  float* partials;  // of partial_floats() for each segment
};

// Attention is computed for each run of this many positions by itself.
constexpr int kSegment = 256;

LOCAL int first_visible(int position, int window) { return window ? most(0, position + 1 - window) : 0; }
LOCAL int first_segment(const AttentionJob& job) { return first_visible(job.first_position, job.window) / kSegment; }
LOCAL int end_segment(const AttentionJob& job) { return ceil_div(job.first_position + job.tokens, kSegment); }

// A row has the weighted sum of its values, then its largest score and its total weight.
LOCAL size_t partial_floats(int rows, int head_size) { return size_t(rows) * (round_up(head_size, kPanel) + 16); }
LOCAL size_t scratch_floats(int rows, int head_size) { return partial_floats(rows, head_size) + rows * kSegment; }

// One head of one sequence in an encoder, where each token sees all the others.
struct EncoderAttentionJob {
  int tokens;
  int head_size;
  float scale;
  const float* bias;  // at the key's position minus the query's, or null
  const float *queries, *keys, *values;
  size_t in_stride;
  float* out;
  size_t out_stride;
};

constexpr int kEncoderQueries = 24;  // whose scores are held at once

LOCAL size_t encoder_scratch_floats(int tokens, int head_size) {
  const size_t span = round_up(tokens, kPanel), padded = round_up(head_size, kPanel);
  return 2 * span * padded + kEncoderQueries * (padded + span + 16);
}

enum class Amount { count, sum };

struct Kernels {
  int tile_rows;
  bool encodes_bfloat16;  // the integer formats always need `encode`
  // Up to kGroup inputs of a panel, from and to [input][column]. `values` is zero past `inputs`.
  void (*pack)(Format format, const float* values, int inputs, char* to);
  void (*unpack)(Storage storage, const char* from, int inputs, float* values);
  void (*read_column)(Storage storage, const char* panel, int column, int inputs, float* out);
  // Rewrites a row in place, as the multiplier of `storage` takes it.
  void (*encode)(Storage storage, float* row, int size);
  void (*multiply_panel)(const PanelJob& job);
  void (*add_strip)(Format format, const Strip& strip, int rows, const float* in, size_t in_stride, float* out,
                    size_t out_stride);
  void (*rms_norm)(const float* in, const float* weight, float epsilon, int size, float* out);
  void (*add_scaled)(const float* in, float scale, int size, float* sum);
  // Turns the first `size` numbers of a head.
  void (*rotate)(float* head, const float* cos, const float* sin, int size);
  // `is_last` says that this step does not fill the next slot.
  void (*write_cache)(const HeadCache& cache, int block, int slot, bool is_last, const float* key, const float* value);
  // Each of a job's segments leaves its results in `partials`, on any thread. Then they are merged.
  void (*attend)(const AttentionJob& job, int segment, float* scratch);
  void (*merge_segments)(const AttentionJob& job);
  void (*attend_to_all)(const EncoderAttentionJob& job, float* scratch);
  void (*layer_norm)(float* row, const float* weight, const float* bias, float epsilon, int size);
  void (*gelu)(float* row, int size);  // and of the row's padding
  // The rest take a size that is a multiple of 32.
  void (*soft_cap)(float* values, float cap, int size);
  bool (*all_finite)(const float* values, int size);
  float (*maximum)(const float* values, int size);
  // How many of the values are at least `floor`, or their sum.
  float (*amount_from)(float floor, Amount amount, const float* values, int size);
  // out = exp((in - shift) * scale), and returns the sum.
  float (*exponentials)(const float* in, float shift, float scale, int size, float* out);
};

extern const Kernels portable, avx512_emulated, avx2, avx512_vnni, avx512;

}  // namespace tideloop
