// Measures this machine's ceilings on the given number of threads and prints them as JSON.
// Each figure is the best of several trials, since interference only ever lowers one.
#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace {

#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64, kAccumulators = 24;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kAccumulators = 12;
#else
constexpr int kVectorBytes = 16, kAccumulators = 12;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Integers = long long __attribute__((vector_size(kVectorBytes)));

constexpr size_t kBufferBytes = size_t{1} << 30;  // far beyond the last-level cache
constexpr size_t kHugePage = size_t{2} << 20;

// Hides a value from the optimizer, which would otherwise drop or hoist the work being timed.
template <class Vector>
inline void keep(Vector& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

template <class Work>
double best_seconds(int threads, int trials, Work work) {
  using Clock = std::chrono::steady_clock;
  std::vector<Clock::time_point> marks;
  std::barrier all_arrived(threads, [&]() noexcept { marks.push_back(Clock::now()); });
  std::vector<std::jthread> pool;
  for (int thread = 0; thread < threads; ++thread) {
    pool.emplace_back([&, thread] {
      for (int trial = 0; trial < trials; ++trial) {
        all_arrived.arrive_and_wait();
        work(thread);
      }
      all_arrived.arrive_and_wait();
    });
  }
  pool.clear();
  auto best = Clock::duration::max();
  for (int trial = 0; trial < trials; ++trial) best = std::min(best, marks[trial + 1] - marks[trial]);
  return std::chrono::duration<double>(best).count();
}

// One stream rarely keeps enough cache misses in flight, and which count is best varies by CPU.
template <int kStreams>
double read_rate(int threads, const char* buffer) {
  // Not a whole number of pages, so that the streams fall into different cache sets.
  const size_t stream_bytes = kBufferBytes / threads / kStreams / 4096 * 4096 - 320;
  const double seconds = best_seconds(threads, 5, [&](int thread) {
    const char* start = buffer + thread * kStreams * stream_bytes;
    for (size_t offset = 0; offset < stream_bytes; offset += 64) {
#pragma GCC unroll 16
      for (int stream = 0; stream < kStreams; ++stream) {
        const char* line = start + stream * stream_bytes + offset;
        __builtin_prefetch(line + 1024);
        Integers loaded = *reinterpret_cast<const Integers*>(line);  // one load brings in the whole line
        keep(loaded);
      }
    }
  });
  return static_cast<double>(stream_bytes) * kStreams * threads / seconds;
}

double read_bandwidth(int threads) {
  char* buffer = static_cast<char*>(std::aligned_alloc(kHugePage, kBufferBytes));
  madvise(buffer, kBufferBytes, MADV_HUGEPAGE);
  std::memset(buffer, 1, kBufferBytes);
  const double best = std::max({read_rate<1>(threads, buffer), read_rate<2>(threads, buffer),
                                read_rate<4>(threads, buffer), read_rate<8>(threads, buffer),
                                read_rate<16>(threads, buffer)});
  std::free(buffer);
  return best;
}

// Operations per second, counting a multiply-add as two. Independent accumulators hide the latency.
template <class Vector, class MultiplyAdd>
double multiply_add_rate(int threads, int element_bytes, MultiplyAdd multiply_add) {
  constexpr long kRepeats = 1'000'000;
  const double seconds = best_seconds(threads, 30, [&](int) {
    Vector sums[kAccumulators] = {};
    Vector operand = Vector{} + 1;
    for (long repeat = 0; repeat < kRepeats; ++repeat) {
#pragma GCC unroll 24
      for (int index = 0; index < kAccumulators; ++index) {
        keep(operand);
        Vector sum = multiply_add(sums[index], operand);
        keep(sum);
        sums[index] = sum;
      }
    }
  });
  return 2.0 * kVectorBytes / element_bytes * kAccumulators * kRepeats * threads / seconds;
}

double float_rate(int threads) {
  double rate = multiply_add_rate<Floats>(threads, 4, [](Floats sum, Floats x) { return sum + x * x; });
#if defined(__AVX512BF16__)
  rate = std::max(rate, multiply_add_rate<Floats>(threads, 2, [](Floats sum, Floats x) {
                    return (Floats)_mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x);
                  }));
#endif
  return rate;
}

// Zero where there is no integer dot product to measure.
double int8_rate([[maybe_unused]] int threads) {
#if defined(__AVX2__)
  return multiply_add_rate<Integers>(threads, 1, [](Integers sum, Integers x) -> Integers {
#if defined(__AVX512VNNI__)
    return _mm512_dpbusd_epi32(sum, x, x);
#elif defined(__AVX512BW__)
    return _mm512_add_epi32(sum, _mm512_madd_epi16(_mm512_maddubs_epi16(x, x), _mm512_set1_epi16(1)));
#elif defined(__AVXVNNI__)
    return _mm256_dpbusd_avx_epi32(sum, x, x);
#else
    return _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(x, x), _mm256_set1_epi16(1)));
#endif
  });
#else
  return 0;
#endif
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::fprintf(stderr, "usage: %s THREADS\n", argv[0]);
    return 2;
  }
  const double floats = float_rate(threads);
  std::printf("{\"bytes_per_second\": %g, \"float_ops_per_second\": %g, \"int8_ops_per_second\": %g}\n",
              read_bandwidth(threads), floats, std::max(floats, int8_rate(threads)));
}
