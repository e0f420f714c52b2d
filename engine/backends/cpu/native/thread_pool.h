// Runs numbered tasks on the caller and a few workers, which may share their cores with a server.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

namespace tideloop {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return size_; }

  // Calls task(index, thread) for each index below count. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    run(count, &task,
        [](const void* context, int index, int thread) { (*static_cast<const Task*>(context))(index, thread); });
  }

 private:
  using Call = void (*)(const void*, int, int);

  // Each thread walks its own run of tasks, which keeps its memory stream unbroken. Then it takes
  // from the far end of the others' runs, so a thread that has lost its core delays nobody.
  struct alignas(128) Share {
    std::atomic<uint64_t> bounds;  // the next task in the low half, the end in the high half
    bool take(bool from_front, int& index);
  };

  void run(int count, const void* context, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  const int size_;
  const pid_t owner_;
  std::vector<Share> shares_;
  std::unique_ptr<std::vector<std::thread>> workers_;
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_ = false;
  alignas(128) std::atomic<int> round_ = 0;
  alignas(128) std::atomic<int> unfinished_ = 0;
};

}  // namespace tideloop
