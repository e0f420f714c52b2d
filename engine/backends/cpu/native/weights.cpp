#include "weights.h"

#include <stdexcept>

namespace tideloop {

static void require(bool condition) {
  if (!condition) throw std::invalid_argument("the weights do not fit the model's shape");
}

Weights::Weights(Machine& machine, Shape model_shape, Format format)
    : shape(std::move(model_shape)), machine_(machine), format_(format) {
  require(shape.num_layers > 0 && shape.num_kv_heads > 0 && shape.num_heads % shape.num_kv_heads == 0);
  require(2 * shape.rope_frequencies.size() == size_t(shape.head_size));
  const int hidden = shape.hidden_size;
  const size_t layer =
      Matrix::bytes(format, shape.qkv_size(), hidden) + Matrix::bytes(format, hidden, shape.query_size()) +
      Matrix::bytes(format, shape.gate_up_size(), hidden) + Matrix::bytes(format, hidden, shape.mlp_size);
  pages_ = Pages(shape.num_layers * layer + 2 * Matrix::bytes(format, shape.vocab_size, hidden));
}

Matrix Weights::take(int outputs, int inputs) {
  char* memory = pages_.data() + used_;
  used_ += Matrix::bytes(format_, outputs, inputs);
  require(used_ <= pages_.size());
  return Matrix(format_, outputs, inputs, memory);
}

void Weights::add_layer(Layer layer, const Source& query, const Source& key, const Source& value, const Source& output,
                        const Source& gate, const Source& up, const Source& down) {
  const int hidden = shape.hidden_size;
  require(int(layer.attention_norm.size()) == hidden && int(layer.mlp_norm.size()) == hidden && layer.window >= 0);
  for (auto* norm : {&layer.query_norm, &layer.key_norm})
    require(norm->empty() || int(norm->size()) == shape.head_size);
  layer.qkv = take(shape.qkv_size(), hidden);
  layer.qkv.pack(machine_, query);
  layer.qkv.pack(machine_, key, shape.query_size());
  layer.qkv.pack(machine_, value, shape.query_size() + shape.key_size());
  layer.output = take(hidden, shape.query_size());
  layer.output.pack(machine_, output);
  layer.gate_up = take(shape.gate_up_size(), hidden);
  layer.gate_up.pack(machine_, gate, 0, true);
  layer.gate_up.pack(machine_, up, kPanel / 2, true);
  layer.down = take(hidden, shape.mlp_size);
  layer.down.pack(machine_, down);
  layers.push_back(std::move(layer));
}

void Weights::finish(const Source& embedding_source, const Source* head_source, std::vector<float> final_norm_weight) {
  require(int(layers.size()) == shape.num_layers && int(final_norm_weight.size()) == shape.hidden_size);
  embedding = head = take(shape.vocab_size, shape.hidden_size);
  if (head_source) {
    head.pack(machine_, *head_source);
    embedding = take(shape.vocab_size, shape.hidden_size);
  }
  embedding.pack(machine_, embedding_source);
  final_norm = std::move(final_norm_weight);
}

}  // namespace tideloop
