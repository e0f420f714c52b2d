// Moves weights between floats and the formats of layout.h. A lane is a column, so every instruction set
// writes the same bytes.
#pragma once

#include "byte_tile.h"

namespace tideloop {
namespace {

INLINE Floats nearest(Floats values) { return values + kRounder - kRounder; }

// The value that is farthest from zero, with its sign. A NaN is the farthest, and so reaches the scale.
INLINE Floats extreme(const float* column, int count) {
  Ints found{};
  for (int i = 0; i < count; ++i) {
    const Ints bits = load<Ints>(column + i * kPanel);
    found = (bits & 0x7fffffff) > (found & 0x7fffffff) ? bits : found;
  }
  return Floats(found);
}

INLINE Floats divide_or_zero(Floats a, Floats b) { return larger(b, -b) > 1e-30f ? a / b : Floats{}; }

template <Format F>
INLINE Floats nearest_level(Floats values) {
  const Floats highest = splat(zero_point(F) - 1), raised = larger(nearest(values), splat(-zero_point(F)));
  return raised < highest ? raised : highest;
}

// The scale with the least squared error, in which large weights count for more, as they do for perplexity.
// Its sign gives the extreme weight the side that has one more level.
template <Format F>
INLINE Floats search_scale(const float* column) {
  constexpr int kTrials = F == Format::w8a8 ? 0 : 12;
  const Floats peak = extreme(column, group_size(F));
  const Floats inverse = divide_or_zero(splat(1), larger(peak, -peak));
  Floats best = peak / float(1 - zero_point(F)), best_fit{};
  for (int trial = 0; trial < kTrials; ++trial) {
    const Floats factor = divide_or_zero(splat(1.25f - zero_point(F) - 0.25f * trial), peak);
    Floats products{}, squares{};
    for (int i = 0; i < group_size(F); ++i) {
      const Floats values = load(column + i * kPanel), levels = nearest_level<F>(values * factor);
      const Floats weighted = levels * (larger(values, -values) * inverse + 0.3f);
      products += weighted * values;
      squares += weighted * levels;
    }
    const Floats scale = divide_or_zero(products, squares), fit = scale * products;
    best = fit > best_fit ? scale : best;
    best_fit = larger(fit, best_fit);
  }
  return best;
}

template <Format F>
void pack_byte_group(const float* values, char* group) {
  uint16_t* scales = reinterpret_cast<uint16_t*>(group);
  for (int column = 0; column < kPanel; column += kLanes) {
    Floats scale = search_scale<F>(values + column);
    for (int i = column; i < column + kLanes; ++i) {
      scale[i - column] =
          from_bfloat16(scales[i % (kPanel / 2) * 2 + i / (kPanel / 2)] = to_bfloat16(scale[i - column]));
    }
    const Floats factor = divide_or_zero(splat(1), scale);
    Words lines[(group_bytes(F) - kShortScaleBytes) / kLineBytes] = {};
    for (int i = 0; i < group_size(F); ++i) {
      const Floats level = nearest_level<F>(load(values + i * kPanel + column) * factor) + float(zero_point(F));
      const Words bits = Words(__builtin_convertvector(level, Ints)) << i % 4 * 8;
      const int step = i / 4;
      if constexpr (F == Format::w8a8) lines[step] |= bits;
      if constexpr (F != Format::w8a8) lines[step / 2] |= (bits & 0x0f0f0f0f) << step % 2 * 4;
      if constexpr (F == Format::int5) lines[4] |= (bits & 0x10101010) >> 4 << step;
    }
    for (int line = 0; const Words bits : lines)
      store(group + kShortScaleBytes + line++ * kLineBytes + 4 * column, bits);
  }
}

void pack_int8_group(const float* values, int inputs, char* group) {
  float factors[kPanel];
  for (int column = 0; column < kPanel; column += kLanes) {
    const Floats limit = Floats(Ints(extreme(values + column, inputs)) & 0x7fffffff);
    store(group + 4 * column, limit / 127.0f);
    store(factors + column, divide_or_zero(splat(127), limit));
  }
  for (int i = 0; i < inputs; i += 2) {
    for (int column = 0; column < kPanel; ++column) UNROLLED for (int half = 0; half < 2; ++half) {
        const float level = values[(i + half) * kPanel + column] * factors[column];
        group[kScaleBytes + i * kPanel + 2 * column + half] = char(bits_of(level + kRounder));
      }
  }
}

template <Format F>
void pack_as(const float* __restrict values, int inputs, char* __restrict to) {
  uint16_t* halves = reinterpret_cast<uint16_t*>(to);
  if constexpr (takes_int8(F)) {
    for (int i = 0; i < inputs; i += group_size(F)) {
      pack_byte_group<F>(values + i * kPanel, to + panel_bytes(F, i));
    }
  } else if constexpr (F == Format::int8) {
    pack_int8_group(values, inputs, to);
  } else if constexpr (F == Format::bfloat16) {
    for (int i = 0; i < inputs; i += 2) {
      for (int column = 0; column < kPanel; ++column) UNROLLED for (int half = 0; half < 2; ++half) {
          halves[i * kPanel + 2 * column + half] = to_bfloat16(values[(i + half) * kPanel + column]);
        }
    }
  } else if constexpr (F == Format::float16) {
    for (int i = 0; i < inputs * kPanel; ++i) halves[i] = to_float16(values[i]);
  } else if constexpr (F == Format::float32) {
    __builtin_memcpy(to, values, inputs * kPanel * sizeof(float));
  }
}

// `levels` are those of a group, in a format with float scales.
template <Format F>
INLINE float level_at(const char* levels, int column, int index) {
  if constexpr (weight_bits(F) == 4) {
    const int nibble =
        load<uint16_t>(levels + index / 8 * kLineBytes + 4 * column + index % 2 * 2) >> index % 8 / 2 * 4;
    return F == Format::float4 ? kFloat4[nibble & 15] : int8_t(nibble << 4) >> 4;
  }
  const int8_t byte = levels[(index / 2 * kPanel + column) * 2 + index % 2];
  return F == Format::float8 ? from_float16(byte * 128 & kFloat8Bits) : byte;
}

// In the group that starts at `group`. A format with no scales may start one at any even input.
template <Format F>
INLINE float weight_at(Storage storage, const char* group, int column, int index) {
  const size_t plain = size_t(index) * kPanel + column, paired = size_t(index / 2 * kPanel + column) * 2 + index % 2;
  if constexpr (F == Format::float32) return load<float>(group + 4 * plain);
  if constexpr (F == Format::float16) return from_float16(load<uint16_t>(group + 2 * plain));
  if constexpr (F == Format::bfloat16) return from_bfloat16(load<uint16_t>(group + 2 * paired));
  if constexpr (!takes_int8(F)) {
    const char* levels = group + header_bytes(storage);
    const float scaled = level_at<F>(levels, column, index) * load<float>(levels - kScaleBytes + 4 * column);
    return storage.has_offsets ? scaled + load<float>(group + 4 * column) : scaled;
  }
  const int level = step_weights<F, uint32_t>(group + kShortScaleBytes + 4 * column, index / 4) >> index % 4 * 8 & 0xff;
  const uint16_t scale = load<uint16_t>(group + column % (kPanel / 2) * 4 + column / (kPanel / 2) * 2);
  return (level - zero_point(F)) * from_bfloat16(scale);
}

void pack(Format format, const float* values, int inputs, char* to) {
  with_format(format, [&]<Format F>() { pack_as<F>(values, inputs, to); });
}

// Calls `task(input, weight_of)` for each input, where `weight_of(column)` gives a weight.
template <class Task>
INLINE void for_each_input(Storage storage, const char* panel, int inputs, const Task& task) {
  with_format(storage.format, [&]<Format F>() {
    const int size = takes_int8(F) ? group_size(F) : storage.group;
    for (int first = 0; first < inputs; first += size) {
      const char* group = panel + panel_bytes(storage, first);
      for (int i = 0; i < least(size, inputs - first); ++i) {
        task(first + i, [=](int column) { return weight_at<F>(storage, group, column, i); });
      }
    }
  });
}

void unpack(Storage storage, const char* from, int inputs, float* __restrict values) {
  for_each_input(storage, from, inputs, [=](int input, auto weight_of) {
    for (int column = 0; column < kPanel; ++column) values[input * kPanel + column] = weight_of(column);
  });
}

void read_column(Storage storage, const char* panel, int column, int inputs, float* out) {
  for_each_input(storage, panel, inputs, [=](int input, auto weight_of) { out[input] = weight_of(column); });
}

}  // namespace
}  // namespace tideloop
