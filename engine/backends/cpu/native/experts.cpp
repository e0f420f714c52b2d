#include "experts.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace tideloop {

int widest_mlp(const Architecture& shape) {
  int widest = 0;
  for (const Layer& layer : shape.layers) {
    widest = std::max({widest, layer.mlp_size(0), layer.mlp_size(layer.num_mlps() - 1)});
  }
  return widest;
}

Mixture::Mixture(Machine& machine, const Architecture& shape)
    : machine_(machine),
      activation_(shape.activation),
      logits_(std::ranges::max(shape.layers, {}, &Layer::num_mlps).num_mlps()),
      sorted_(shape.hidden_size),
      gated_(widest_mlp(shape)) {}

void Mixture::run(const Experts& experts, const LayerWeights& weights, const Rows& in, int rows, const Rows& out,
                  const Matrix& next) {
  const Kernels& kernels = machine_.kernels;
  const int active = experts.active();
  logits_.reserve(rows), sorted_.reserve(rows * active), gated_.reserve(rows * active);
  choices_.resize(rows * active);
  weights.router.multiply(machine_, in, rows, Epilogue::store, logits_, next);
  machine_.for_each_row(rows, [&](int row) { choose(experts, logits_[row], &choices_[row * active]); });
  sort_by_expert(weights);

  // A checkpoint's own levels may differ from expert to expert, in format or in the order of the inputs.
  const Matrix& first = *gate_ups_[0].matrix;
  const bool alike = std::ranges::all_of(gate_ups_, [&](auto& each) { return each.matrix->encodes_like(first); });
  machine_.for_each_row(rows, [&](int row) {
    if (alike) first.encode(kernels, in[row]);
    for (const Choice& choice : std::span(&choices_[row * active], active)) {
      std::copy_n(in[row], in.stride, sorted_[choice.row]);
      if (!alike) weights.mlps[choice.expert].gate_up.encode(kernels, sorted_[choice.row]);
    }
  });
  const bool narrow = std::ranges::all_of(downs_, [&](auto& each) { return each.matrix->takes_bfloat16(kernels); });
  Matrix::multiply(machine_, gate_ups_, sorted_, narrow ? Epilogue::gate_to_bfloat16 : Epilogue::gate, gated_,
                   *downs_[0].matrix, activation_);
  if (!narrow) {
    machine_.for_each_row(choices_.size(), [&](int index) {
      weights.mlps[choices_[index].expert].down.encode(kernels, gated_[choices_[index].row]);
    });
  }
  Matrix::multiply(machine_, downs_, gated_, Epilogue::store, sorted_, next);

  machine_.for_each_row(rows, [&](int row) {
    std::fill_n(out[row], out.width, 0.0f);
    for (int i = 0; i < active; ++i) {
      const Choice& choice = choices_[row * active + i];
      kernels.add_scaled(sorted_[choice.row], choice.weight, out.width, out[row]);
    }
  });
}

// Best first, and the lower index of two that are equal. Logits that are not numbers give weights that are not.
void Mixture::choose(const Experts& experts, const float* logits, Choice* choices) const {
  for (int expert = 0; expert < experts.count; ++expert) {
    int place = least(expert, experts.per_token);
    for (; place > 0 && logits[expert] > choices[place - 1].weight; --place) {
      if (place < experts.per_token) choices[place] = choices[place - 1];
    }
    if (place < experts.per_token) choices[place] = {expert, logits[expert], 0};
  }
  const float best = choices[0].weight;
  float total = 0;
  for (int i = 0; i < (experts.normalized ? experts.per_token : experts.count); ++i) {
    total += std::exp((experts.normalized ? choices[i].weight : logits[i]) - best);
  }
  for (int i = 0; i < experts.per_token; ++i) choices[i].weight = std::exp(choices[i].weight - best) / total;
  if (experts.shared_size) choices[experts.per_token] = {experts.count, 1 / (1 + std::exp(-logits[experts.count])), 0};
}

void Mixture::sort_by_expert(const LayerWeights& weights) {
  std::vector<int> starts(weights.mlps.size());
  for (Choice& choice : choices_) choice.row = starts[choice.expert]++;
  gate_ups_.clear(), downs_.clear();
  for (int expert = 0, first = 0; expert < int(starts.size()); ++expert) {
    const int count = std::exchange(starts[expert], first);
    if (count == 0) continue;
    gate_ups_.push_back({&weights.mlps[expert].gate_up, first, count});
    downs_.push_back({&weights.mlps[expert].down, first, count});
    first += count;
  }
  for (Choice& choice : choices_) choice.row += starts[choice.expert];
}

}  // namespace tideloop
