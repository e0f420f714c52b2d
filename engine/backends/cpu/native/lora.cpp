#include "lora.h"

#include <algorithm>
#include <span>
#include <stdexcept>
#include <utility>

#include "numbers.h"

namespace tideloop {

constexpr int kReductionRows = 24;  // in one task

// The outputs and the inputs.
static std::pair<int, int> matrix_size(const Architecture& shape, int index, Role role) {
  const Layer& layer = shape.layers.at(index);
  if (role == Role::qkv) return {shape.qkv_size(), shape.hidden_size};
  if (role == Role::output) return {shape.hidden_size, shape.query_size()};
  if (layer.experts()) throw std::invalid_argument("experts cannot be adapted");
  if (role == Role::gate_up) return {gate_up_size(layer.mlp_size(0)), shape.hidden_size};
  return {shape.hidden_size, layer.mlp_size(0)};
}

// Each column's weights, or null for padding.
using Columns = std::vector<const float*>;

static Columns columns_of(const Parts& parts, int outputs, int inputs, int padded, bool interleave) {
  Columns columns;
  for (const auto [part, row] : place_columns(parts, outputs, inputs, interleave)) {
    if (part && part->storage.format != Format::float32) throw std::invalid_argument("an adapter must come as float32");
    columns.push_back(part ? static_cast<const float*>(part->data) + size_t(row) * inputs : nullptr);
  }
  columns.resize(padded);
  return columns;
}

// A part of a joined matrix is zero in the ranks of the other parts.
static Strip nonzero_inputs(std::span<const float* const> columns, int inputs) {
  auto is_zero = [&](int input) {
    return std::ranges::all_of(columns, [&](const float* column) { return !column || column[input] == 0; });
  };
  int first = 0, end = inputs;
  while (first < end && is_zero(first)) ++first;
  while (first < end && is_zero(end - 1)) --end;
  return {nullptr, first, end - first};
}

Lora::Lora(Machine& machine, Architecture architecture, Format format, const std::vector<Source>& sources)
    : shape(std::move(architecture)), format(format), layers_(shape.num_layers()) {
  if (format != Format::float32 && format != Format::float16) throw std::invalid_argument("not an adapter's format");
  Columns columns;
  std::vector<std::pair<Strip*, size_t>> offsets;
  size_t bytes = 0;
  auto plan = [&](std::vector<Strip>& strips, const Columns& own, int inputs) {
    if (!strips.empty()) throw std::invalid_argument("a matrix is adapted twice");
    strips.resize(own.size() / kStrip);
    for (int first = 0; Strip& strip : strips) {
      strip = nonzero_inputs(std::span(own).subspan(std::exchange(first, first + kStrip), kStrip), inputs);
      offsets.emplace_back(&strip, std::exchange(bytes, bytes + strip.inputs * kStrip * weight_bits(format) / 8));
    }
    columns.insert(columns.end(), own.begin(), own.end());
  };
  for (const auto& [layer, role, down, ups] : sources) {
    const auto [outputs, inputs] = matrix_size(shape, layer, role);
    const int rank = down.outputs;
    Factors& factors = layers_[layer][int(role)];
    plan(factors.down, columns_of({down}, rank, inputs, round_up(rank, kStrip), false), inputs);
    plan(factors.up, columns_of(ups, outputs, rank, round_up(outputs, kPanel), role == Role::gate_up), rank);
    largest_rank = most(largest_rank, rank);
  }
  pages_ = Pages(bytes);
  machine.pool.run(offsets.size(), [&](int index, int) {
    const auto [strip, offset] = offsets[index];
    char* to = pages_.data() + offset;
    strip->weights = to;
    for (int i = 0; i < strip->inputs * kStrip; ++i) {
      const float* column = columns[index * kStrip + i % kStrip];
      const float value = column ? column[strip->first_input + i / kStrip] : 0;
      if (format == Format::float32) reinterpret_cast<float*>(to)[i] = value;
      if (format == Format::float16) reinterpret_cast<uint16_t*>(to)[i] = to_float16(value);
    }
  });
}

void LoraRows::add(const Lora* lora, int row) {
  if (!lora) return;
  if (empty() || runs_.back().lora != lora || runs_.back().first_row + runs_.back().rows != row) {
    if (!empty() && lora->format != runs_[0].lora->format) throw std::invalid_argument("adapters differ in format");
    if (!reduced_ || reduced_->width < lora->largest_rank) reduced_.emplace(lora->largest_rank);
    runs_.push_back({lora, row, 0});
  }
  ++runs_.back().rows;
}

const LoraProduct* LoraRows::reduce(int layer, Role role, const Rows& in) {
  reductions_.clear(), ups_.clear();
  for (const auto [lora, first_row, rows] : runs_) {
    const auto& [down, up] = lora->factors(layer, role);
    if (down.empty()) continue;
    ups_.push_back({up.data(), first_row, rows});
    for (int done = 0; done < rows; done += kReductionRows) {
      for (int i = 0; i < int(down.size()); ++i) {
        reductions_.push_back({&down[i], first_row + done, least(kReductionRows, rows - done), i * kStrip});
      }
    }
  }
  if (ups_.empty()) return nullptr;
  Rows& out = *reduced_;
  out.reserve(runs_.back().first_row + runs_.back().rows);
  product_ = {runs_[0].lora->format, ups_.data(), int(ups_.size()), out[0], out.stride};
  machine_.pool.run(reductions_.size(), [&](int task, int) {
    const auto [strip, first, rows, column] = reductions_[task];
    for (int row = first; row < first + rows; ++row) std::fill_n(out[row] + column, kStrip, 0.0f);
    machine_.kernels.add_strip(product_.format, *strip, rows, in[first], in.stride, out[first] + column, out.stride);
  });
  return &product_;
}

}  // namespace tideloop
