// Products of unsigned weights of 4, 5 or 8 bits and int8 inputs.
//
// A group's sum is an exact integer, and the groups are added in order. So the tile's shape changes no bit.
#pragma once

#include "../kernels.h"
#include "simd.h"
#include "tile.h"

namespace tideloop {
namespace {

template <int Size>
struct InputGroup {
  float scale;
  int32_t correction;  // what the weights' zero point adds to each sum, negated
  int8_t values[Size];
};

// In place. The scale also keeps the sum of each two neighbours within 128, or AVX2's int16 sums would saturate.
template <Format F>
void encode_int8(float* row, int size) {
  typedef uint64_t Pairs __attribute__((vector_size(kLanes * 4)));
  constexpr int kSize = group_size(F), kVectors = kSize / kLanes;
  auto* out = reinterpret_cast<InputGroup<kSize>*>(row);
  for (int start = 0; start < size; start += kSize, ++out) {
    Floats values[kVectors];
    Ints largest{};  // as bits, in which a NaN is the largest and so reaches the scale
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      values[v] = start + v * kLanes < size ? load(row + start + v * kLanes) : Floats{};
      const Floats with_neighbours = values[v] + Floats(Pairs(values[v]) >> 32);
      largest = larger(largest, larger(Ints(values[v]) & 0x7fffffff, Ints(with_neighbours) & 0x7fffffff));
    }
    const float limit = float_of(largest_lane(largest)), factor = limit > 1e-30f ? 127 / limit : 0;
    int32_t levels[kSize], sum = 0;
    UNROLLED for (int v = 0; v < kVectors; ++v) store(levels + v * kLanes, values[v] * factor + kRounder);
    for (int i = 0; i < kSize; ++i) sum += out->values[i] = int8_t(levels[i]);
    out->scale = limit / 127;
    out->correction = -sum * zero_point(F);
  }
}

// For each column, the weights of four inputs. `lines` points at the first of those columns in a group's first line.
template <Format F, class T = Words>
INLINE T step_weights(const char* lines, int step) {
  if constexpr (F == Format::w8a8) return load<T>(lines + step * kLineBytes);
  const T low = load<T>(lines + step / 2 * kLineBytes) >> step % 2 * 4 & 0x0f0f0f0f;
  if constexpr (F == Format::int4) return low;
  const T high = load<T>(lines + 4 * kLineBytes);
  return low | ((step < 4 ? high << (4 - step) : high >> (step - 4)) & 0x10101010);
}

INLINE Floats group_scales(const char* group, int column) {
  const Words pairs = load<Words>(group + column % (kPanel / 2) * 4);
  return column < kPanel / 2 ? low_bfloat16(pairs) : high_bfloat16(pairs);
}

// Unpacking takes registers too.
constexpr int byte_accumulators(Format format) {
  return format == Format::w8a8 ? kAccumulators : kAccumulators * 2 / 3;
}

// Meanwhile each step fetches a little at `ahead`, in each of Panels streams that are `apart`.
template <Format F, int Rows, int Panels>
INLINE void multiply_group(const char* group, const char* inputs, size_t in_stride, float* out, Prefetcher& ahead,
                           size_t apart) {
  using Input = InputGroup<group_size(F)>;
  constexpr bool kNarrow = F != Format::w8a8;
  constexpr int kVectors = tile_vectors(Rows, byte_accumulators(F)), kSteps = group_size(F) / 4;
  constexpr int kLinesPerStep = ceil_div(group_bytes(F), 64 * Panels * kSteps * kPanelVectors / kVectors);
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    Ints sums[Rows][kVectors] = {};
    Inputs<Rows> in(inputs + offsetof(Input, values), in_stride);
    UNROLLED_FOR_SPEED for (int step = 0; step < kSteps; ++step, in.advance(4)) {
      UNROLLED for (int panel = 0; panel < Panels; ++panel) UNROLLED for (int line = 0; line < kLinesPerStep; ++line) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead.next + panel * apart + 64 * line), 0, 2);
      }
      ahead.next += ahead.stride;
      asm volatile("" : "+r"(ahead.next));
      Words weights[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        weights[v] = step_weights<F>(group + kShortScaleBytes + 4 * (column + v * kLanes), step);
      }
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Words input = Words{} + load<uint32_t>(in.row(r));
        UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = dot_bytes<kNarrow>(weights[v], input, sums[r][v]);
      }
      if constexpr (Rows > 1) asm volatile("" : "+r"(group));  // reload, rather than spill what was loaded
    }
    in.advance(-int(sizeof(Input)));
    Floats scales[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) scales[v] = group_scales(group, column + v * kLanes);
    UNROLLED for (int r = 0; r < Rows; ++r) UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Ints sum = byte_sums<kNarrow>(sums[r][v]) + load<int32_t>(in.row(r) + offsetof(Input, correction));
      float* at = out + r * kPanel + column + v * kLanes;
      store(at, multiply_add(__builtin_convertvector(sum, Floats), scales[v] * load<float>(in.row(r)), load(at)));
    }
  }
}

// A lone row may take several panels, `apart` bytes from each other, whose rows of output follow each other.
template <Format F, int Rows, int Panels = 1>
__attribute__((noinline)) void multiply_byte_tile(const Product p, Prefetcher& prefetcher, size_t apart = 0) {
  constexpr int kSteps = Panels * group_size(F) / 4 * kPanelVectors / tile_vectors(Rows, byte_accumulators(F));
  for (int group = 0; group < p.steps; ++group, prefetcher.next += prefetcher.stride) {
    Prefetcher ahead{prefetcher.next, (prefetcher.stride - 1) / kSteps + 1};
    const char* inputs = p.in + group * sizeof(InputGroup<group_size(F)>);
    _Pragma("GCC unroll 1") for (int panel = 0; panel < Panels; ++panel) {
      const char* weights = p.weights + group * group_bytes(F) + panel * apart;
      multiply_group<F, Rows, Panels>(weights, inputs, p.in_stride, p.out + panel * kPanel, ahead, apart);
    }
  }
}

template <Format F, int Rows = byte_accumulators(F) / 2>
INLINE void multiply_some_bytes(int rows, const Product& product, Prefetcher& prefetcher) {
  if (rows == Rows) return multiply_byte_tile<F, Rows>(product, prefetcher);
  if constexpr (Rows > 1) multiply_some_bytes<F, Rows - 1>(rows, product, prefetcher);
}

template <Format F>
void multiply_bytes(const PanelJob& job, float* sums) {
  const size_t bytes = panel_bytes(F, job.inputs);
  const int tiles = ceil_div(job.rows, byte_accumulators(F) / 2), groups = ceil_div(job.inputs, group_size(F));
  Product product{job.panel, groups, reinterpret_cast<const char*>(job.in), 4 * job.in_stride, sums, kPanel, false};
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(job.rows > 1 ? job.next_panel : job.panel + 2 * kStreamingDistance),
                        size_t(ceil_div(group_bytes(F), tiles))};
  __builtin_memset(sums, 0, (job.spacing ? kStreams : job.rows) * kPanel * sizeof(float));
  if (job.spacing) return multiply_byte_tile<F, 1, kStreams>(product, prefetcher, job.spacing * bytes);
  for (int tile = 0; tile < tiles; ++tile) {
    const int count = job.rows / tiles + (tile < job.rows % tiles);
    multiply_some_bytes<F>(count, product, prefetcher);
    product.in += count * product.in_stride;
    product.out += count * product.out_stride;
  }
}

}  // namespace
}  // namespace tideloop
