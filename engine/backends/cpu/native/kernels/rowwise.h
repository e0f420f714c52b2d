// Kernels that work on one row at a time.
#pragma once

#include "../kernels.h"
#include "simd.h"

namespace tideloop {
namespace {

void rms_norm(const float* in, const float* weight, float epsilon, int size, float* out) {
  Floats squares{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) squares = multiply_add(load(in + i), load(in + i), squares);
  float sum = sum_lanes(squares);
  for (; i < size; ++i) sum += in[i] * in[i];
  const float scale = 1 / __builtin_sqrtf(sum / size + epsilon);
  for (i = 0; i < size; ++i) out[i] = in[i] * scale * weight[i];
}

void add_scaled(const float* __restrict in, float scale, int size, float* __restrict sum) {
  for (int i = 0; i < size; ++i) sum[i] += in[i] * scale;
}

void rotate(float* __restrict head, const float* cos, const float* sin, int size) {
  const int half = size / 2;
  for (int i = 0; i < half; ++i) {
    const float first = head[i], second = head[half + i];
    head[i] = first * cos[i] - second * sin[i];
    head[half + i] = second * cos[i] + first * sin[i];
  }
}

// In place, into the first half of the row.
void encode_bfloat16(float* row, int size) {
  for (int i = 0; i < size; i += kLanes) narrow_bfloat16(row + i / 2, load(row + i));
}

// cap * tanh(value / cap)
void soft_cap(float* values, float cap, int size) {
  for (int i = 0; i < size; i += kLanes) {
    const Words bits = load<Words>(values + i);
    const Floats decay = exponential(Floats(bits & 0x7fffffff) * (-2 / cap));
    store(values + i, Words((1.0f - decay) / (1.0f + decay) * cap) | (bits & 0x80000000));
  }
}

bool all_finite(const float* values, int size) {
  Words poison{};
  for (int i = 0; i < size; i += kLanes) poison |= Words(load(values + i) * 0.0f);
  return sum_lanes(Floats(poison)) == 0;
}

float maximum(const float* values, int size) {
  Floats even = load(values), odd = even;
  for (int i = 0; i < size; i += 2 * kLanes) {
    even = larger(even, load(values + i));
    odd = larger(odd, load(values + i + kLanes));
  }
  return largest_lane(larger(even, odd));
}

float amount_from(float floor, Amount amount, const float* values, int size) {
  auto add_up = [&](auto worth) {
    Floats sums[32 / kLanes] = {};
    for (int i = 0; i < size; i += 32) UNROLLED for (int v = 0; v < 32 / kLanes; ++v) {
        const Floats some = load(values + i + v * kLanes);
        sums[v] += Floats(Ints(worth(some)) & (some >= floor));
      }
    UNROLLED for (int v = 1; v < 32 / kLanes; ++v) sums[0] += sums[v];
    return sum_lanes(sums[0]);
  };
  return amount == Amount::count ? add_up([](Floats) { return splat(1); }) : add_up([](Floats some) { return some; });
}

// A value always lands in the same lane, so zeros added at either end leave the sum as it was.
float exponentials(const float* in, float shift, float scale, int size, float* out) {
  Floats sums{};
  for (int i = 0; i < size; i += kLanes) {
    Floats values = exponential((load(in + i) - shift) * scale);
    store(out + i, values);
    sums += values;
  }
  return sum_lanes(sums);
}

}  // namespace
}  // namespace tideloop
