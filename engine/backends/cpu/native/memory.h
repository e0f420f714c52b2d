// Zeroed memory straight from the system: it costs nothing until touched, and all of it goes back.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>

#include "layout.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace tideloop {

class Pages {
 public:
  Pages() = default;

  explicit Pages(size_t bytes) : size_(bytes) {
    const size_t mapped = bytes + 2 * kHugePage;
    void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    mapping_.reset(start, [mapped](void* address) {
      ASAN_UNPOISON_MEMORY_REGION(address, mapped);
      munmap(address, mapped);
    });
    data_ = static_cast<char*>(start) + kHugePage - reinterpret_cast<uintptr_t>(start) % kHugePage;
#if defined(MADV_HUGEPAGE)
    madvise(data_, bytes, MADV_HUGEPAGE);  // streaming weights through 4 KB pages misses the TLB
#endif
    ASAN_POISON_MEMORY_REGION(start, mapped);
    ASAN_UNPOISON_MEMORY_REGION(data_, bytes);
  }

  char* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  std::shared_ptr<void> mapping_;
  char* data_ = nullptr;
  size_t size_ = 0;
};

// Rows of floats, padded to whole panels and a cache line more, so that they differ in cache set.
class Rows {
 public:
  explicit Rows(int width) : width(width), stride(round_up(width, kPanel) + 16) {}

  // Growing loses the contents.
  void reserve(size_t rows) {
    if (rows * stride * sizeof(float) > pages_.size()) pages_ = Pages(rows * stride * sizeof(float));
  }

  float* operator[](size_t row) const { return reinterpret_cast<float*>(pages_.data()) + row * stride; }

  const int width;
  const size_t stride;

 private:
  Pages pages_;
};

}  // namespace tideloop
