// The register tile behind every product: a few rows of inputs times part of a panel.
//
// Each output has one accumulator, which takes its products in the order of the inputs. So neither
// the tile's shape nor a pause to store and reload it changes a bit of the result.
#pragma once

#include "../kernels.h"
#include "simd.h"

namespace tideloop {
namespace {

// A multiplier reads one step of a panel, in kParts parts, and the inputs that go with it.
struct Float32 {
  using Operand = Floats;
  using Sum = Floats;
  static constexpr int kInputs = 1, kParts = 1, kColumnBytes = 4, kInputBytes = 4;
  static constexpr bool kScaled = false;
  static INLINE Floats weights(const char* from, int) { return load(from); }
  static INLINE Floats input(const char* from, int part) { return splat(load<float>(from + 4 * part)); }
  static INLINE Floats add(Floats input, Floats weights, Floats sum) { return accumulate(input, weights, sum); }
};

struct Float16 : Float32 {
  static constexpr int kColumnBytes = 2;
  static INLINE Floats weights(const char* from, int) { return widen_float16(from); }
};

struct WidenedBfloat16 : Float32 {
  static constexpr int kInputs = 2, kParts = 2, kInputBytes = 8;
  static INLINE Floats weights(const char* from, int part) {
    return part == 0 ? low_bfloat16(load<Words>(from)) : high_bfloat16(load<Words>(from));
  }
};

struct Bfloat16Dot {
  using Operand = Words;
  using Sum = Floats;
  static constexpr int kInputs = 2, kParts = 1, kColumnBytes = 4, kInputBytes = 4;
  static constexpr bool kScaled = false;
  static INLINE Words weights(const char* from, int) { return load<Words>(from); }
  static INLINE Words input(const char* from, int) { return Words{} + load<uint32_t>(from); }
  static INLINE Floats add(Words input, Words weights, Floats sum) { return dot_bfloat16(input, weights, sum); }
};

// int8 weights times int16 inputs. One tile covers one group, whose sums cannot overflow.
struct Int8 : Bfloat16Dot {
  using Sum = Ints;
  static constexpr int kColumnBytes = 2;
  static constexpr bool kScaled = true;
  static INLINE Words weights(const char* from, int) { return widen_int8(from); }
  static INLINE Ints add(Words input, Words weights, Ints sum) { return dot_int16(input, weights, sum); }
};

struct Int4 : Int8 {
  static constexpr int kInputs = 8, kParts = 4, kColumnBytes = 4, kInputBytes = 16;
  static INLINE Words weights(const char* from, int part) { return widen_int4(load<Words>(from), part); }
  static INLINE Words input(const char* from, int part) { return Int8::input(from + 4 * part, 0); }
};

struct Float4 : Int4 {
  static INLINE Words weights(const char* from, int part) { return widen_float4(load<Words>(from), part); }
};

struct Float8 : WidenedBfloat16 {
  static constexpr int kColumnBytes = 2;
  static constexpr bool kScaled = true;
  static INLINE Floats weights(const char* from, int part) { return widen_float8(from, part); }
};

// What precedes each group of int16 inputs.
struct InputHeader {
  float scale;
  float sum;  // of the inputs, for the weights' offsets
};

template <class M>
constexpr bool kTakesInt16 = __is_base_of(Int8, M);

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kTileRows = kAccumulators / 2;

// As wide as the registers allow: few rows need the width to hide the latency of an addition.
constexpr int tile_vectors(int rows, int accumulators = kAccumulators) {
  int vectors = kPanelVectors;
  while (rows * vectors > accumulators) vectors /= 2;
  return vectors;
}

// How far ahead to fetch when the weights are used once, as they stream by.
constexpr int kStreamingDistance = 1024;

// Pulls in the memory that comes next, a little at each step, so that loads overlap arithmetic.
struct Prefetcher {
  uintptr_t next;
  size_t stride;
};

struct Product {
  const char* weights;
  int steps;
  const char* in;
  size_t in_stride;  // in bytes
  float* out;
  size_t out_stride;
  bool accumulate;
  bool has_offsets = false;
};

// A pointer for every third row, as an address can add one or two strides to it. Left alone, the compiler
// keeps an offset for each row, and runs out of registers.
template <int Rows>
struct Inputs {
  static constexpr int kPointers = ceil_div(Rows, 3);
  const char* thirds[kPointers];
  const size_t stride;

  INLINE Inputs(const char* first, size_t stride) : stride(stride) {
    UNROLLED for (int i = 0; i < kPointers; ++i) thirds[i] = first + 3 * i * stride;
  }
  INLINE const char* row(int r) const { return thirds[r / 3] + r % 3 * stride; }
  INLINE void advance(int bytes) {
    UNROLLED for (const char*& third : thirds) {
      third += bytes;
      asm volatile("" : "+r"(third));
    }
  }
};

template <class M, int Rows, int Vectors>
INLINE void multiply_step(const char*& weights, size_t offset, const Inputs<Rows>& in,
                          typename M::Sum (&sums)[Rows][Vectors]) {
  constexpr int kVectorBytes = kLanes * M::kColumnBytes;
  UNROLLED for (int part = 0; part < M::kParts; ++part) {
    // The smaller side stays in registers while the other passes by.
    if constexpr (Rows < Vectors) {
      typename M::Operand inputs[Rows];
      UNROLLED for (int r = 0; r < Rows; ++r) inputs[r] = M::input(in.row(r), part);
      UNROLLED for (int v = 0; v < Vectors; ++v) {
        auto column = M::weights(weights + offset + v * kVectorBytes, part);
        UNROLLED for (int r = 0; r < Rows; ++r) sums[r][v] = M::add(inputs[r], column, sums[r][v]);
      }
    } else {
      typename M::Operand columns[Vectors];
      UNROLLED for (int v = 0; v < Vectors; ++v) columns[v] = M::weights(weights + offset + v * kVectorBytes, part);
      UNROLLED for (int r = 0; r < Rows; ++r) {
        auto input = M::input(in.row(r), part);
        UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = M::add(input, columns[v], sums[r][v]);
      }
    }
    if constexpr (M::kParts > 1) asm volatile("" : "+r"(weights));  // reload, rather than spill what was loaded
  }
}

// Hidden from the compiler, which would work out and spill the address of every accumulator before it starts.
INLINE void next_row(float*& out, size_t stride) {
  out += stride;
  asm volatile("" : "+r"(out));
}

template <class M, int Rows, int Vectors>
INLINE void store_sums(const Product& p, int column, typename M::Sum (&sums)[Rows][Vectors]) {
  float* row = p.out + column;
  UNROLLED for (int r = 0; r < Rows; ++r, next_row(row, p.out_stride)) UNROLLED for (int v = 0; v < Vectors; ++v) {
    float* out = row + v * kLanes;
    if constexpr (M::kScaled) {  // a group's scales lie just before its numbers, in both operands
      const char* scales = p.weights - kScaleBytes + 4 * (column + v * kLanes);
      Floats scale = load(scales), before = p.accumulate ? load(out) : Floats{};
      if constexpr (kTakesInt16<M>) {
        const char* header = p.in + r * p.in_stride - sizeof(InputHeader);
        scale *= load<float>(header + offsetof(InputHeader, scale));
        const Floats inputs = splat(load<float>(header + offsetof(InputHeader, sum)));
        if (p.has_offsets) before = multiply_add(load(scales - kScaleBytes), inputs, before);
      }
      store(out, multiply_add(__builtin_convertvector(sums[r][v], Floats), scale, before));
    } else {
      store(out, sums[r][v]);
    }
  }
}

// With several panels, `apart` bytes from each other, each one's rows of output follow the last one's.
// With one, it fetches at two places that far apart.
template <class M, int Rows, int Panels = 1>
__attribute__((noinline)) void multiply_tile(const Product& product, Prefetcher& prefetcher, size_t apart) {
  constexpr int kVectors = tile_vectors(Rows * Panels);
  const Product p = product;
  auto [ahead, ahead_stride] = prefetcher;
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    typename M::Sum sums[Panels][Rows][kVectors];
    UNROLLED for (int r = 0; r < Panels * Rows; ++r) UNROLLED for (auto& sum : sums[r / Rows][r % Rows]) sum =
        typename M::Sum{};
    if (!M::kScaled && p.accumulate) {
      float* row = p.out + column;
      UNROLLED for (int r = 0; r < Panels * Rows; ++r, next_row(row, p.out_stride)) {
        UNROLLED for (int v = 0; v < kVectors; ++v) sums[r / Rows][r % Rows][v] =
            load<typename M::Sum>(row + v * kLanes);
      }
    }
    const char *weights = p.weights + column * M::kColumnBytes, *end = p.in + p.steps * M::kInputBytes;
    for (Inputs<Rows> in(p.in, p.in_stride); in.row(0) != end; in.advance(M::kInputBytes)) {
      UNROLLED for (int panel = 0; panel < Panels; ++panel) {
        UNROLLED for (int line = 0; line < kVectors * kLanes * M::kColumnBytes; line += Panels > 1 ? 64 : 128) {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead + panel * apart + line), 0, 2);
          if (Panels == 1) __builtin_prefetch(reinterpret_cast<const void*>(ahead + apart + line), 0, 2);
        }
        multiply_step<M>(weights, panel * apart, in, sums[panel]);
      }
      weights += kPanel * M::kColumnBytes;
      ahead += ahead_stride;
    }
    UNROLLED for (int panel = 0; panel < Panels; ++panel) {
      Product own = p;
      own.weights += panel * apart;
      own.out += panel * Rows * p.out_stride;
      store_sums<M>(own, column, sums[panel]);
    }
  }
  prefetcher.next = ahead;
}

template <class M, int Rows = kTileRows>
INLINE void multiply_some_rows(int rows, const Product& product, Prefetcher& prefetcher, size_t apart) {
  if (rows == Rows) return multiply_tile<M, Rows>(product, prefetcher, apart);
  if constexpr (Rows > 1) multiply_some_rows<M, Rows - 1>(rows, product, prefetcher, apart);
}

// Any number of rows, in tiles of nearly equal height. Meanwhile it fetches as many bytes at `upcoming`.
// Of three tiles or more, the last can be spared to fetch `read_ahead` instead.
template <class M>
void multiply_rows(int rows, Product product, const void* upcoming, Region read_ahead = {}) {
  const int tiles = ceil_div(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  const int own_tiles = tiles - (read_ahead.bytes && tiles > 2), tile_passes = kPanelVectors / tile_vectors(height);
  constexpr int kStepBytes = kPanel * M::kColumnBytes;
  // One tile is still bound by memory, so it fetches the two halves of a long run side by side.
  const int streams = rows > 1 && tiles == 1 && product.steps > kGroup ? 2 : 1;
  const size_t apart = streams == 2 ? product.steps * kStepBytes / 2 : 64;
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(upcoming),
                        size_t(ceil_div(kStepBytes, streams * own_tiles * tile_passes))};
  for (int tile = 0; tile < tiles; ++tile) {
    if (tile == own_tiles) {
      const int stride = least(ceil_div(read_ahead.bytes, tile_passes * product.steps), kStepBytes / tile_passes);
      prefetcher = {reinterpret_cast<uintptr_t>(read_ahead.start), size_t(stride)};
    }
    const int count = height + (tile < taller);
    multiply_some_rows<M>(count, product, prefetcher, apart);
    product.in += count * product.in_stride;
    product.out += count * product.out_stride;
  }
}

// One row times kStreams panels. A lone row is bound by memory, which is faster for several streams than for one.
template <class M>
void multiply_streams(const Product& product, size_t apart, const void* upcoming) {
  constexpr int kPasses = kPanelVectors / tile_vectors(kStreams);
  Prefetcher prefetcher{reinterpret_cast<uintptr_t>(upcoming), kPanel * M::kColumnBytes / kPasses};
  multiply_tile<M, 1, kStreams>(product, prefetcher, apart);
}

}  // namespace
}  // namespace tideloop
