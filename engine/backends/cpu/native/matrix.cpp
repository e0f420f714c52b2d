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
  if (is_stored_only(storage_.format)) throw std::invalid_argument("floats cannot be packed in that format");
  machine.pool.run(ceil_div(outputs_, kPanel), [&](int panel, int) {
    for (int first = 0; first < inputs_; first += kGroup) {
      alignas(64) float values[kGroup * kPanel] = {};
      const int count = least(kGroup, inputs_ - first);
      read(panel, first, count, values);
      machine.kernels.pack(storage_.format, values, count, at(panel, first));
    }
  });
}

static void read_row(const Linear& source, int row, int first, int count, float* column) {
  const size_t start = size_t(row) * source.inputs + first;
  auto copy = [&](const auto* from, auto convert) {
    for (int i = 0; i < count; ++i) column[i * kPanel] = convert(from[start + i]);
  };
  const auto* halves = static_cast<const uint16_t*>(source.data);
  if (source.storage.format == Format::float32) copy(static_cast<const float*>(source.data), [](float x) { return x; });
  if (source.storage.format == Format::float16) copy(halves, [](uint16_t x) { return from_float16(x); });
  if (source.storage.format == Format::bfloat16) copy(halves, [](uint16_t x) { return from_bfloat16(x); });
}

void Matrix::copy_levels(const Linear& part, int row, int column) {
  const int groups = ceil_div(inputs_, storage_.group), header = header_bytes(storage_), own = column % kPanel;
  const uint8_t* levels = static_cast<const uint8_t*>(part.data) + size_t(row) * inputs_;
  for (int group = 0; group < groups; ++group) {
    char* to = at(column / kPanel, group * storage_.group) + header;
    float* scale = reinterpret_cast<float*>(to - kScaleBytes) + own;
    *scale = part.scales[size_t(row) * groups + group];
    if (part.offsets) scale[-kPanel] = part.offsets[size_t(row) * groups + group];
    uint8_t from[kGroup] = {};
    const int count = least(storage_.group, inputs_ - group * storage_.group);
    std::copy_n(levels + group * storage_.group, count, from);
    if (weight_bits(storage_.format) == 8) {
      for (int i = 0; i < count; i += 2) std::copy_n(from + i, 2, to + i * kPanel + 2 * own);
      continue;
    }
    for (int i = 0; i < count; i += 8) {
      uint32_t word = 0;
      for (int j = 0; j < 8; ++j) word |= (from[i + j] & 15u) << (j % 2 * 16 + j / 2 * 4);
      reinterpret_cast<uint32_t*>(to)[i / 8 * kPanel + own] = word;
    }
  }
}

std::vector<Column> place_columns(const Parts& parts, int outputs, int inputs, bool interleave) {
  std::vector<Column> columns(round_up(outputs, kPanel));
  for (int first = 0; const Linear& part : parts) {
    for (int row = 0; row < part.outputs; ++row) {
      const int column = first + (interleave ? row / kStrip * kPanel + row % kStrip : row);
      if (part.inputs != inputs || column >= outputs) throw std::invalid_argument("a matrix has the wrong shape");
      columns[column] = {&part, row};
    }
    first += interleave ? kStrip : part.outputs;
  }
  return columns;
}

void Matrix::pack(Machine& machine, const Parts& parts, bool interleave) {
  const bool has_levels = !parts.empty() && parts[0].scales;
  if (has_levels && parts[0].order) order_.assign(parts[0].order, parts[0].order + parts[0].inputs);
  for (const Linear& part : parts) {
    const bool is_alike = part.scales && part.storage == storage_ &&
                          std::ranges::equal(order_, std::span(part.order, part.order ? part.inputs : 0));
    if (has_levels ? !is_alike : bool(part.scales)) throw std::invalid_argument("a matrix's parts differ in format");
  }
  const std::vector<Column> sources = place_columns(parts, outputs_, inputs_, interleave);
  for (int column = 0; column < outputs_; ++column) {
    const auto [part, row] = sources[column];
    if (part && part->bias) bias_.resize(sources.size()), bias_[column] = part->bias[row];
  }
  if (has_levels) {
    return machine.pool.run(ceil_div(outputs_, kPanel), [&](int panel, int) {
      for (int column = panel * kPanel; column < (panel + 1) * kPanel; ++column) {
        if (const auto [part, row] = sources[column]; part) copy_levels(*part, row, column);
      }
    });
  }
  fill(machine, [&](int panel, int first, int count, float* values) {
    for (int column = 0; column < kPanel; ++column) {
      const auto [part, row] = sources[panel * kPanel + column];
      if (part) read_row(*part, row, first, count, values + column);
    }
  });
}

void Matrix::pack(Machine& machine, const Matrix& source) {
  bias_ = source.bias_, order_ = source.order_;
  fill(machine, [&](int panel, int first, int count, float* values) {
    machine.kernels.unpack(source.storage_, source.at(panel, first), count, values);
  });
}

void Matrix::read_column(const Kernels& kernels, int column, float* out) const {
  std::vector<float> stored(order_.size());
  kernels.read_column(storage_, at(column / kPanel, 0), column % kPanel, inputs_, order_.empty() ? out : stored.data());
  for (size_t i = 0; i < order_.size(); ++i) out[order_[i]] = stored[i];
}

void Matrix::encode(const Kernels& kernels, float* row) const {
  if (!order_.empty()) {
    const std::vector<float> given(row, row + inputs_);
    for (int i = 0; i < inputs_; ++i) row[i] = given[order_[i]];
  }
  std::fill(row + inputs_, row + round_up(inputs_, kPanel), 0.0f);
  if (is_encoded(kernels)) kernels.encode(storage_, row, inputs_);
}

void Matrix::encode(Machine& machine, const Rows& in, int rows) const {
  if (!is_encoded(machine.kernels) && inputs_ % 2 == 0 && order_.empty()) return;
  machine.for_each_row(rows, [&](int row) { encode(machine.kernels, in[row]); });
}

Matrix::Tasks Matrix::divide(const Kernels& kernels, int first_row, int rows, int threads) const {
  const int input_bytes = takes_int8(storage_.format) ? 1 : is_encoded(kernels) ? 2 : 4;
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
  const size_t bytes = panel_bytes(storage_, inputs_);
  return {storage_,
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
          {},
          nullptr,
          row,
          panel};
}

void Matrix::multiply(Machine& machine, const Rows& in, int rows, Epilogue epilogue, const Rows& out,
                      const Matrix& next, const Activation& activation, const LoraProduct* lora) const {
  const int threads = machine.pool.size();
  const Tasks tasks = divide(machine.kernels, 0, rows, threads);
  machine.pool.run(tasks.count(), [&](int task, int thread) {
    PanelJob own = job(tasks, task, in, epilogue, activation, out);
    if (rows <= tasks.block_rows && task + 1 == tasks.per_block * (thread + 1) / threads) {
      own.next_panel = next.at(ceil_div(next.outputs_, kPanel) * thread / threads, 0);
    }
    own.lora = lora;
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
