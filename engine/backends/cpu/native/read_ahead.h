// The attention of decodes waits for memory, and products of many rows leave it idle. So each task of a
// product fetches a piece of the keys and values that its thread will attend to in the next layer.
#pragma once

#include <vector>

#include "kernels.h"

namespace tideloop {

class ReadAhead {
 public:
  explicit ReadAhead(int threads) : shares_(threads) {}

  std::vector<int32_t> blocks;  // in the order in which attention reads them

  // `first` is one layer's part of block 0.
  void start(Region first, size_t block_bytes) {
    first_ = first;
    block_bytes_ = block_bytes;
    for (size_t thread = 0; thread < shares_.size(); ++thread) {
      shares_[thread] = {blocks.size() * thread / shares_.size(), blocks.size() * (thread + 1) / shares_.size()};
    }
  }

  void stop() { shares_.assign(shares_.size(), {}); }

  Region take(int thread) {
    Share& share = shares_[thread];
    if (share.next == share.end) return {};
    return {first_.start + blocks[share.next++] * block_bytes_, first_.bytes};
  }

 private:
  struct alignas(128) Share {
    size_t next, end;
  };

  std::vector<Share> shares_;
  Region first_{};
  size_t block_bytes_ = 0;
};

}  // namespace tideloop
