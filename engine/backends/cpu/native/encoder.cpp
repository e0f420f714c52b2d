#include "encoder.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace tideloop {

Encoder::Encoder(Machine& machine, Format format, int hidden_size, int num_heads, int mlp_size, float epsilon,
                 LayerNorm input_norm, std::vector<float> position_bias)
    : machine_(machine),
      format_(format),
      hidden_size_(hidden_size),
      num_heads_(num_heads),
      mlp_size_(mlp_size),
      epsilon_(epsilon),
      input_norm_(checked(std::move(input_norm))),
      position_bias_(std::move(position_bias)),
      hidden_(hidden_size),
      input_(hidden_size),
      qkv_(3 * hidden_size),
      mlp_(mlp_size) {
  if (hidden_size < 1 || mlp_size < 1 || num_heads < 1 || hidden_size % num_heads || position_bias_.size() % num_heads)
    throw std::invalid_argument("the encoder's sizes do not fit");
}

LayerNorm Encoder::checked(LayerNorm norm) const {
  if (int(norm.weight.size()) != hidden_size_ || int(norm.bias.size()) != hidden_size_)
    throw std::invalid_argument("a norm has the wrong size");
  return norm;
}

Matrix Encoder::pack(const Parts& parts, int outputs, int inputs) {
  const Pages& pages = weight_pages_.emplace_back(Matrix::bytes({format_}, outputs, inputs));
  Matrix matrix({format_}, outputs, inputs, pages.data());
  matrix.pack(machine_, parts);
  return matrix;
}

void Encoder::add_layer(const Parts& qkv, const Parts& output, LayerNorm attention_norm, const Parts& up,
                        const Parts& down, LayerNorm mlp_norm) {
  layers_.push_back({pack(qkv, 3 * hidden_size_, hidden_size_), pack(output, hidden_size_, hidden_size_),
                     pack(up, mlp_size_, hidden_size_), pack(down, hidden_size_, mlp_size_),
                     checked(std::move(attention_norm)), checked(std::move(mlp_norm))});
}

int Encoder::longest_sequence(std::span<const float> states, std::span<const int32_t> starts) const {
  bool fits = starts.size() > 1 && starts[0] == 0 && size_t(starts.back()) * hidden_size_ == states.size();
  int longest = 0;
  for (size_t i = 1; fits && i < starts.size(); ++i) {
    fits = starts[i] > starts[i - 1];
    if (fits) longest = most(longest, starts[i] - starts[i - 1]);
  }
  const bool has_biases = position_bias_.empty() || position_bias_.size() / num_heads_ + 1 >= 2 * size_t(longest);
  if (!fits || !has_biases || layers_.empty()) throw std::invalid_argument("the sequences do not fit the encoder");
  return longest;
}

void Encoder::run(std::span<float> states, std::span<const int32_t> starts) {
  const int longest = longest_sequence(states, starts), tokens = starts.back();
  for (Rows* rows : {&hidden_, &input_, &qkv_, &mlp_}) rows->reserve(tokens);
  const size_t scratch = encoder_scratch_floats(longest, hidden_size_ / num_heads_) * machine_.pool.size();
  if (scratch * sizeof(float) > scratch_.size()) scratch_ = Pages(scratch * sizeof(float));
  auto state = [&](int row) { return &states[size_t(row) * hidden_size_]; };

  machine_.for_each_row(tokens, [&](int row) { std::copy_n(state(row), hidden_size_, hidden_[row]); });
  normalize(input_norm_, tokens, layers_[0].qkv);
  for (size_t index = 0; index < layers_.size(); ++index) {
    const Layer &layer = layers_[index], &next = layers_[(index + 1) % layers_.size()];
    layer.qkv.multiply(machine_, input_, tokens, Epilogue::store, qkv_, layer.output);
    attend(starts);
    layer.output.encode(machine_, input_, tokens);
    layer.output.multiply(machine_, input_, tokens, Epilogue::add, hidden_, layer.up);
    normalize(layer.attention_norm, tokens, layer.up);
    layer.up.multiply(machine_, input_, tokens, Epilogue::store, mlp_, layer.down);
    machine_.for_each_row(tokens, [&](int row) {
      machine_.kernels.gelu(mlp_[row], mlp_size_);
      layer.down.encode(machine_.kernels, mlp_[row]);
    });
    layer.down.multiply(machine_, mlp_, tokens, Epilogue::add, hidden_, next.qkv);
    normalize(layer.mlp_norm, tokens, next.qkv);
  }
  machine_.for_each_row(tokens, [&](int row) { std::copy_n(hidden_[row], hidden_size_, state(row)); });
}

void Encoder::normalize(const LayerNorm& norm, int tokens, const Matrix& next) {
  machine_.for_each_row(tokens, [&](int row) {
    machine_.kernels.layer_norm(hidden_[row], norm.weight.data(), norm.bias.data(), epsilon_, hidden_size_);
    std::copy_n(hidden_[row], hidden_size_, input_[row]);
    next.encode(machine_.kernels, input_[row]);
  });
}

void Encoder::attend(std::span<const int32_t> starts) {
  const int head_size = hidden_size_ / num_heads_;
  const size_t biases = position_bias_.size() / num_heads_, scratch = scratch_.size() / machine_.pool.size();
  machine_.pool.run(int(starts.size() - 1) * num_heads_, [&](int task, int thread) {
    const int sequence = task / num_heads_, head = task % num_heads_, first = starts[sequence];
    const float* queries = qkv_[first] + head * head_size;
    const EncoderAttentionJob job{starts[sequence + 1] - first,
                                  head_size,
                                  1 / std::sqrt(float(head_size)),
                                  biases ? &position_bias_[head * biases + biases / 2] : nullptr,
                                  queries,
                                  queries + hidden_size_,
                                  queries + 2 * hidden_size_,
                                  qkv_.stride,
                                  input_[first] + head * head_size,
                                  input_.stride};
    machine_.kernels.attend_to_all(job, reinterpret_cast<float*>(scratch_.data() + thread * scratch));
  });
}

}  // namespace tideloop
