#include "matrix.h"

#include <algorithm>
#include <stdexcept>

#include "numbers.h"

namespace tideloop {

// The rows that pass over all panels together should stay in a core's own cache.
constexpr int kRowBlockBytes = 288 * 1024;
constexpr int kMinRowBlock = 48, kRowsForOwnBlock = 64;

// `read(panel, first input, inputs, values)` gives the weights as [input][column].
template <class Read>
void Matrix::fill(Machine& machine, const Read& read) {
  machine.pool.run(ceil_div(outputs_, kPanel), [&](int panel, int) {
    for (int first = 0; first < inputs_; first += kGroup) {
      alignas(64) float values[kGroup * kPanel] = {};
      const int count = least(kGroup, inputs_ - first);
      read(panel, first, count, values);
      machine.kernels.pack(format_, values, count, at(panel, first));
    }
  });
}

static void read_row(const Linear& source, int row, int first, int count, float* column) {
  const size_t start = size_t(row) * source.inputs + first;
  auto copy = [&](const auto* from, auto convert) {
    for (int i = 0; i < count; ++i) column[i * kPanel] = convert(from[start + i]);
  };
  const auto* halves = static_cast<const uint16_t*>(source.data);
  if (source.format == Format::float32) copy(static_cast<const float*>(source.data), [](float x) { return x; });
  if (source.format == Format::float16) copy(halves, [](uint16_t x) { return from_float16(x); });
  if (source.format == Format::bfloat16) copy(halves, [](uint16_t x) { return from_bfloat16(x); });
}

void Matrix::pack(Machine& machine, const Parts& parts, bool interleave) {
  constexpr int kHalf = kPanel / 2;
  std::vector<std::pair<const Linear*, int>> sources(round_up(outputs_, kPanel));  // each column's part and row
  for (int first = 0; const Linear& part : parts) {
    for (int row = 0; row < part.outputs; ++row) {
      const int column = first + (interleave ? row / kHalf * kPanel + row % kHalf : row);
      if (part.inputs != inputs_ || column >= outputs_) throw std::invalid_argument("a matrix has the wrong shape");
      sources[column] = {&part, row};
      if (part.bias) bias_.resize(sources.size()), bias_[column] = part.bias[row];
    }
    first += interleave ? kHalf : part.outputs;
  }
  fill(machine, [&](int panel, int first, int count, float* values) {
    for (int column = 0; column < kPanel; ++column) {
      const auto [part, row] = sources[panel * kPanel + column];
      if (part) read_row(*part, row, first, count, values + column);
    }
  });
}

void Matrix::pack(Machine& machine, const Matrix& source) {
  bias_ = source.bias_;
  fill(machine, [&](int panel, int first, int count, float* values) {
    machine.kernels.unpack(source.format_, source.at(panel, first), count, values);
  });
}

void Matrix::read_column(const Kernels& kernels, int column, float* out) const {
  kernels.read_column(format_, at(column / kPanel, 0), column % kPanel, inputs_, out);
}

void Matrix::encode(const Kernels& kernels, float* row) const {
  std::fill(row + inputs_, row + round_up(inputs_, kPanel), 0.0f);
  if (is_encoded(kernels)) kernels.encode(format_, row, inputs_);
}

void Matrix::encode(Machine& machine, const Rows& in, int rows) const {
  if (!is_encoded(machine.kernels) && inputs_ % 2 == 0) return;
  machine.for_each_row(rows, [&](int row) { encode(machine.kernels, in[row]); });
}

Matrix::Tasks Matrix::divide(const Kernels& kernels, int first_row, int rows, int threads) const {
  const int input_bytes = takes_int8(format_) ? 1 : is_encoded(kernels) ? 2 : 4;
  const int limit = std::clamp(kRowBlockBytes / (inputs_ * input_bytes), kMinRowBlock, kMaxPanelRows);
  const int panels = ceil_div(outputs_, kPanel);
  // Given enough rows, each thread has blocks of its own, so that a row stays on one core from kernel to kernel.
  const int blocks = round_up(ceil_div(rows, limit), rows >= kRowsForOwnBlock * threads ? threads : 1);
  // A lone row takes panel i with panels i + spacing and so on, for an equal number of i on each thread.
  const int spacing = rows == 1 ? panels / kStreams / threads * threads : 0;
  return {first_row, rows, round_up(ceil_div(rows, blocks), kernels.tile_rows), spacing,
          panels - (kStreams - 1) * spacing};
}

PanelJob Matrix::job(const Tasks& tasks, int task, const Rows& in, Epilogue epilogue, const Activation& activation,
                     const Rows& out) const {
  const int index = task % tasks.per_block, done = task / tasks.per_block * tasks.block_rows;
  const int panel = index < tasks.spacing ? index : index + (kStreams - 1) * tasks.spacing,
            row = tasks.first_row + done;
  const size_t bytes = panel_bytes(format_, inputs_);
  return {format_,
          epilogue,
          activation,
          data_ + panel * bytes,
          data_ + (panel + 1) * bytes,
          bias_.empty() ? nullptr : &bias_[panel * kPanel],
          index < tasks.spacing ? tasks.spacing : 0,
          inputs_,
          least(tasks.block_rows, tasks.rows - done),
          in[row],
          in.stride,
          out[row] + panel * output_floats(epilogue),
          out.stride,
          {}};
}

void Matrix::multiply(Machine& machine, const Rows& in, int rows, Epilogue epilogue, const Rows& out,
                      const Matrix& next, const Activation& activation) const {
  const int threads = machine.pool.size();
  const Tasks tasks = divide(machine.kernels, 0, rows, threads);
  machine.pool.run(tasks.count(), [&](int task, int thread) {
    PanelJob own = job(tasks, task, in, epilogue, activation, out);
    if (rows <= tasks.block_rows && task + 1 == tasks.per_block * (thread + 1) / threads) {
      own.next_panel = next.at(ceil_div(next.outputs_, kPanel) * thread / threads, 0);
    }
    own.read_ahead = machine.read_ahead.take(thread);
    machine.kernels.multiply_panel(own);
  });
}

void Matrix::multiply(Machine& machine, std::span<const Group> groups, const Rows& in, Epilogue epilogue,
                      const Rows& out, const Matrix& next, const Activation& activation) {
  std::vector<Tasks> tasks;
  std::vector<int> starts{0};
  for (const auto [matrix, first_row, rows] : groups) {
    starts.push_back(starts.back() + tasks.emplace_back(matrix->divide(machine.kernels, first_row, rows, 1)).count());
  }
  machine.pool.run(starts.back(), [&](int task, int) {
    const size_t group = std::ranges::upper_bound(starts, task) - starts.begin() - 1;
    PanelJob own = groups[group].matrix->job(tasks[group], task - starts[group], in, epilogue, activation, out);
    const Matrix& following = group + 1 < groups.size() ? *groups[group + 1].matrix : next;
    if (task + 1 == starts[group + 1]) own.next_panel = following.data_;
    machine.kernels.multiply_panel(own);
  });
}

}  // namespace tideloop
