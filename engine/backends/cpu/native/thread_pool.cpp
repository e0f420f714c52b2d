#include "thread_pool.h"

#include <unistd.h>

#include <chrono>

namespace tideloop {

using namespace std::chrono_literals;

// Spins through the gaps inside a step, offers its core during those between steps, and then sleeps.
static void wait_for_change(const std::atomic<int>& value, int old) {
  const auto start = std::chrono::steady_clock::now();
  for (auto waited = 0ns; waited < 500us; waited = std::chrono::steady_clock::now() - start) {
    for (int spin = 0; spin < 32; ++spin) {
      if (value.load(std::memory_order_acquire) != old) return;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    if (waited > 40us) std::this_thread::yield();
  }
  value.wait(old);
}

bool ThreadPool::Share::take(bool from_front, int& index) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  while (uint32_t(seen) < seen >> 32) {
    index = from_front ? uint32_t(seen) : (seen >> 32) - 1;
    const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t(1) << 32);
    if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) return true;
  }
  return false;
}

ThreadPool::ThreadPool(int threads)
    : size_(threads), owner_(getpid()), shares_(threads), workers_(std::make_unique<std::vector<std::thread>>()) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_->emplace_back(&ThreadPool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (getpid() == owner_) {
    stop();
  } else {
    (void)workers_.release();  // after a fork they do not exist, and joining them would hang
  }
}

void ThreadPool::stop() {
  stopping_ = true;
  ++round_;
  round_.notify_all();
  for (std::thread& worker : *workers_) worker.join();
}

void ThreadPool::run(int count, const void* context, Call call) {
  if (count <= 1 || size_ == 1) {
    for (int index = 0; index < count; ++index) call(context, index, 0);
    return;
  }
  // A worker reads these only while it holds a task, so one that arrives late does no harm.
  context_ = context;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (uint64_t thread = 0; thread < uint64_t(size_); ++thread) {
    const uint64_t begin = count * thread / size_, end = count * (thread + 1) / size_;
    shares_[thread].bounds.store(end << 32 | begin, std::memory_order_release);
  }
  ++round_;
  round_.notify_all();
  work(0);
  while (int left = unfinished_.load(std::memory_order_acquire)) wait_for_change(unfinished_, left);
}

void ThreadPool::work(int thread) {
  int finished = 0;
  for (int offset = 0; offset < size_; ++offset) {
    Share& share = shares_[(thread + offset) % size_];
    for (int index; share.take(offset == 0, index); ++finished) call_(context_, index, thread);
  }
  if (finished && unfinished_.fetch_sub(finished) == finished) unfinished_.notify_one();
}

void ThreadPool::serve(int thread) {
  for (int seen = 0;;) {
    wait_for_change(round_, seen);
    seen = round_.load();
    if (stopping_) return;
    work(thread);
  }
}

}  // namespace tideloop
