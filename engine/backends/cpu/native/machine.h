// The kernels and threads that all computation runs on.
#pragma once

#include <string>

#include "read_ahead.h"
#include "thread_pool.h"

namespace tideloop {

// Those that this processor runs, fastest first. The emulation, which exists for tests, comes last.
std::vector<std::string> instruction_sets();
const Kernels& kernels_for(const std::string& instruction_set);

struct Machine {
  Machine(const std::string& instruction_set, int threads)
      : kernels(kernels_for(instruction_set)), pool(threads), read_ahead(threads) {}

  // For light work on each row: a few rows are not worth waking a worker.
  template <class Task>
  void for_each_row(int rows, const Task& task) {
    constexpr int kRowsPerTask = 8;
    pool.run(ceil_div(rows, kRowsPerTask), [&](int index, int) {
      for (int row = index * kRowsPerTask; row < least(rows, (index + 1) * kRowsPerTask); ++row) task(row);
    });
  }

  const Kernels& kernels;
  ThreadPool pool;
  ReadAhead read_ahead;
};

}  // namespace tideloop
