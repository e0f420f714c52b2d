// The vector layer: the compiler's own vector types, plus the few operations that they lack.
#pragma once

#if defined(USE_AVX2) || defined(USE_AVX512)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../numbers.h"

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
// For long loops, which would make builds that are only for tests slow to compile.
#if defined(EMULATE_AVX512) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define UNROLLED_FOR_SPEED
#else
#define UNROLLED_FOR_SPEED UNROLLED
#endif

namespace tideloop {
namespace {

// kAccumulators: how many vectors a tile may keep in registers.
#if defined(USE_AVX512) || defined(EMULATE_AVX512)
constexpr int kLanes = 16, kAccumulators = 24;
#elif defined(USE_AVX2)
constexpr int kLanes = 8, kAccumulators = 12;
#else
constexpr int kLanes = 4, kAccumulators = 12;
#endif

#if defined(USE_BFLOAT16) || defined(EMULATE_AVX512)
constexpr bool kHasBfloat16Dot = true;
#else
constexpr bool kHasBfloat16Dot = false;
#endif

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));

// Not memcpy, for which the compiler takes a tile's accumulators through the stack.
template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
};

template <class T = Floats>
INLINE T load(const void* from) {
  return static_cast<const Unaligned<T>*>(from)->value;
}

template <class T>
INLINE void store(void* to, T value) {
  static_cast<Unaligned<T>*>(to)->value = value;
}

INLINE Floats splat(float value) { return value - Floats{}; }
template <class T>
INLINE T larger(T a, T b) {
  return a > b ? a : b;
}
INLINE Floats low_bfloat16(Words pairs) { return Floats(pairs << 16); }
INLINE Floats high_bfloat16(Words pairs) {
#if defined(USE_AVX2)
  static constexpr Words kMask = Words{} + 0xffff0000u;
  asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(kMask));  // from memory: a tile has no register for it
  return Floats(pairs);
#else
  return Floats(pairs & 0xffff0000u);
#endif
}

// multiply_add: a * b + sum.
// widen_float16, widen_int8: one vector's worth of numbers from memory. Each lane gets two int8, as int16.
// dot_int16: adds the products of each lane's two pairs to sum.
#if defined(USE_AVX512)

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
INLINE Floats widen_float16(const void* from) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)); }
INLINE Words widen_int8(const void* from) { return Words(_mm512_cvtepi8_epi16(load<__m256i>(from))); }
INLINE Ints dot_int16(Words a, Words b, Ints sum) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
}

#elif defined(USE_AVX2)

INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }
INLINE Floats widen_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE Words widen_int8(const void* from) { return Words(_mm256_cvtepi8_epi16(load<__m128i>(from))); }
INLINE Ints dot_int16(Words a, Words b, Ints sum) {
  asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(__m256i(a), __m256i(b))));  // see accumulate
  return sum;
}

#else

#if defined(__aarch64__) && !defined(EMULATE_AVX512)
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }
#else
INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
#endif

typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));

INLINE Words widen_halves(const void* from) { return __builtin_convertvector(load<Halves>(from), Words); }

// The vector form of from_float16.
INLINE Floats widen_float16(const void* from) {
  Words half = widen_halves(from);
  Words magnitude = Words(Floats((half & 0x7fff) << 13) * 0x1p112f);
  Words not_finite = Words(Ints((half & 0x7c00) + 0x400) << 16 >> 31) & 0x7f800000;
  return Floats(magnitude | not_finite | (half & 0x8000) << 16);
}

INLINE Words widen_int8(const void* from) {
  Words pairs = widen_halves(from);
  return (Words(Ints(pairs << 24) >> 24) & 0xffff) | Words(Ints(pairs << 16) >> 24) << 16;
}

INLINE Ints dot_int16(Words a, Words b, Ints sum) {
  return sum + (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
}

#endif

// One vector's worth of 8-bit floats, from the first or second byte of each pair. See kFloat8Bits.
INLINE Floats widen_float8(const void* from, int byte) {
  typedef int16_t Pairs __attribute__((vector_size(kLanes * 2)));
  const Pairs halves = load<Pairs>(from) << (8 - 8 * byte) >> 1 & int16_t(kFloat8Bits);
  return widen_float16(&halves);
}

// One nibble of each 16 bits, as a signed number.
INLINE Words widen_int4(Words words, int nibble) { return Words(Shorts(words) << (12 - 4 * nibble) >> 12); }

// The same, through kFloat4.
INLINE Words widen_float4(Words words, int nibble) {
#if defined(USE_AVX512)
  const __m512i table = _mm512_cvtepi8_epi16(_mm256_broadcastsi128_si256(load<__m128i>(kFloat4)));
  return Words(_mm512_permutexvar_epi16(__m512i(words >> 4 * nibble), table));
#elif defined(USE_AVX2)
  const Words high_bytes = (nibble < 2 ? words << (8 - 4 * nibble) : words >> (4 * nibble - 8)) & 0x0f000f00;
  const __m256i table = _mm256_broadcastsi128_si256(load<__m128i>(kFloat4));
  return Words(Shorts(_mm256_shuffle_epi8(table, __m256i(high_bytes))) >> 8);
#else  // codes 5, 6 and 7 are 1, 2 and 5 below their values
  const Shorts code = Shorts(widen_int4(words, nibble)), sign = code >> 15, low = code & 7;
  return Words(((low + ((low - 4) & (4 - low) >> 15) + (2 & (6 - low) >> 15)) ^ sign) - sign);
#endif
}

// Adds the products of each lane's four unsigned weights and four signed inputs to sum, which `byte_sums` then reads.
// AVX2 keeps two int16 sums in a lane for Narrow weights, which have room for a whole group.
#if defined(USE_AVX2)

INLINE Ints add_halves(Ints halves) {
  static constexpr Ints kOnes = Ints{} + 0x10001;
  asm("vpmaddwd %1, %0, %0" : "+x"(halves) : "m"(kOnes));  // from memory: a tile has no register for it
  return halves;
}

template <bool Narrow>
INLINE Ints dot_bytes(Words weights, Words inputs, Ints sum) {
  const Ints halves = Ints(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
  if constexpr (Narrow) asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(halves));  // see accumulate
  if constexpr (!Narrow) asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(add_halves(halves)));
  return sum;
}

template <bool Narrow>
INLINE Ints byte_sums(Ints sum) {
  return Narrow ? add_halves(sum) : sum;
}

#else

template <bool Narrow>
INLINE Ints dot_bytes(Words weights, Words inputs, Ints sum) {
#if defined(USE_AVX512)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));  // see accumulate
#else
  for (int shift = 0; shift < 32; shift += 8)
    sum += Ints(weights >> shift & 0xff) * (Ints(inputs << (24 - shift)) >> 24);
#endif
  return sum;
}

template <bool Narrow>
INLINE Ints byte_sums(Ints sum) {
  return sum;
}

#endif

// dot_int16, for pairs of bfloat16.
INLINE Floats dot_bfloat16(Words a, Words b, Floats sum) {
#if defined(USE_BFLOAT16)
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#else  // as the instruction does it: the high pair first
  return low_bfloat16(a) * low_bfloat16(b) + (high_bfloat16(a) * high_bfloat16(b) + sum);
#endif
}

// multiply_add, always in place. Left to choose, the compiler moves or spills a tile's accumulators.
INLINE Floats accumulate(Floats a, Floats b, Floats sum) {
#if defined(USE_AVX2) || defined(USE_AVX512)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

INLINE uint16_t narrow_float16(float value) {
#if defined(USE_AVX2) || defined(USE_AVX512)
  return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#else
  return to_float16(value);
#endif
}

// One vector's worth, to memory.
INLINE void narrow_bfloat16(void* to, Floats values) {
#if defined(USE_BFLOAT16)
  store(to, _mm512_cvtneps_pbh(values));
#else
  uint16_t narrow[kLanes];
  UNROLLED for (int i = 0; i < kLanes; ++i) narrow[i] = to_bfloat16(values[i]);
  __builtin_memcpy(to, narrow, sizeof narrow);
#endif
}

INLINE float sum_lanes(Floats values) {
  float sum = 0;
  UNROLLED for (int i = 0; i < kLanes; ++i) sum += values[i];
  return sum;
}

template <class T>
INLINE auto largest_lane(T values) {
  auto largest = values[0];
  UNROLLED for (int i = 1; i < kLanes; ++i) largest = values[i] > largest ? values[i] : largest;
  return largest;
}

// Adding this leaves a small float's nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// For x up to 80. Exactly 0 below -80, so masked scores vanish and no subnormal appears. Keeps NaN.
INLINE Floats exponential(Floats x) {
  Floats shifted = multiply_add(x, splat(1.44269504f), splat(kRounder));
  Floats power = shifted - kRounder;
  Floats rest = multiply_add(power, splat(2.12194440e-4f), multiply_add(power, splat(-0.693359375f), x));
  constexpr float kTaylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Floats series = splat(1.0f / 720);
  UNROLLED for (float coefficient : kTaylor) series = multiply_add(series, rest, splat(coefficient));
  Floats result = series * Floats((Words(shifted) + 127) << 23);
  return Floats(Ints(result) & ~(x < -80.0f));
}

}  // namespace
}  // namespace tideloop
