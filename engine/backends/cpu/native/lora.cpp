#include "lora.h"

#include <stdexcept>
#include <utility>

namespace tideloop {

// The outputs and the inputs.
static std::pair<int, int> matrix_size(const Architecture& shape, int index, Role role) {
  const Layer& layer = shape.layers.at(index);
  if (role == Role::qkv) return {shape.qkv_size(), shape.hidden_size};
  if (role == Role::output) return {shape.hidden_size, shape.query_size()};
  if (layer.experts()) throw std::invalid_argument("experts cannot be adapted");
  if (role == Role::gate_up) return {gate_up_size(layer.mlp_size(0)), shape.hidden_size};
  return {shape.hidden_size, layer.mlp_size(0)};
}

Lora::Lora(Machine& machine, Architecture architecture, Format format, const std::vector<Source>& sources)
    : shape(std::move(architecture)), format(format), layers_(shape.num_layers()) {
  if (format != Format::float32 && format != Format::float16) throw std::invalid_argument("not an adapter's format");
  size_t bytes = 0;
  for (const auto& [layer, role, down, ups] : sources) {
    const auto [outputs, inputs] = matrix_size(shape, layer, role);
    bytes += Matrix::bytes({format}, down.outputs, inputs) + Matrix::bytes({format}, outputs, down.outputs);
  }
  pages_ = Pages(bytes);
  char* free = pages_.data();
  auto allocate = [&](int outputs, int inputs) {
    return Matrix({format}, outputs, inputs, std::exchange(free, free + Matrix::bytes({format}, outputs, inputs)));
  };
  for (const auto& [layer, role, down, ups] : sources) {
    const auto [outputs, inputs] = matrix_size(shape, layer, role);
    Factors& factors = layers_[layer][int(role)];
    factors = {down.outputs, allocate(down.outputs, inputs), allocate(outputs, down.outputs)};
    factors.down.pack(machine, Parts{down});
    factors.up.pack(machine, ups, role == Role::gate_up);
    largest_rank = most(largest_rank, factors.rank);
  }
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

const LoraProduct* LoraRows::reduce(int layer, Role role, const Rows& in, const Matrix& next) {
  downs_.clear(), ups_.clear();
  for (const auto [lora, first_row, rows] : runs_) {
    const auto& [rank, down, up] = lora->factors(layer, role);
    if (rank == 0) continue;
    downs_.push_back({&down, first_row, rows});
    ups_.push_back({up.panels(), rank, first_row, rows});
  }
  if (ups_.empty()) return nullptr;
  reduced_->reserve(runs_.back().first_row + runs_.back().rows);
  Matrix::multiply(machine_, downs_, in, Epilogue::store, *reduced_, next);
  product_ = {runs_[0].lora->format, ups_.data(), int(ups_.size()), (*reduced_)[0], reduced_->stride};
  return &product_;
}

}  // namespace tideloop
