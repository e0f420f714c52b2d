#include "weights.h"

#include <stdexcept>

namespace tideloop {

static void require(bool condition) {
  if (!condition) throw std::invalid_argument("the weights do not fit the model's shape");
}

size_t Weights::bytes(const Architecture& shape, Formats formats) {
  const int hidden = shape.hidden_size;
  size_t bytes = (shape.tied_head ? 1 : 2) * Matrix::bytes(formats.head, shape.vocab_size, hidden);
  for (const auto& [attention, mlp] : shape.layers) {
    bytes += Matrix::bytes(formats.qkv, shape.qkv_size(), hidden) +
             Matrix::bytes(formats.output, hidden, shape.query_size()) +
             Matrix::bytes(formats.gate_up, mlp.gate_up_size(), hidden) + Matrix::bytes(formats.down, hidden, mlp.size);
  }
  return bytes;
}

Weights::Weights(Machine& machine, Architecture architecture, Formats formats)
    : shape(std::move(architecture)), machine_(machine), formats_(formats), pages_(bytes(shape, formats)) {
  require(shape.num_layers() > 0 && shape.num_kv_heads > 0 && shape.num_heads % shape.num_kv_heads == 0);
  for (const auto& [attention, mlp] : shape.layers) {
    require(attention.window >= 0);
    require(!attention.rope || 2 * attention.rope->frequencies.size() == size_t(shape.head_size));
  }
}

Matrix Weights::allocate(Format format, int outputs, int inputs) {
  Matrix matrix(format, outputs, inputs, pages_.data() + used_);
  used_ += Matrix::bytes(format, outputs, inputs);
  require(used_ <= pages_.size());
  return matrix;
}

LayerWeights& Weights::allocate_layer() {
  require(!final_norm.empty() && !is_complete());
  const DenseMlp& mlp = shape.layers[layers.size()].mlp;
  const int hidden = shape.hidden_size;
  return layers.emplace_back(LayerWeights{{},
                                          allocate(formats_.qkv, shape.qkv_size(), hidden),
                                          allocate(formats_.output, hidden, shape.query_size()),
                                          allocate(formats_.gate_up, mlp.gate_up_size(), hidden),
                                          allocate(formats_.down, hidden, mlp.size)});
}

void Weights::add_embedding(const Parts& parts) {
  embedding = allocate(formats_.head, shape.vocab_size, shape.hidden_size);
  embedding.pack(machine_, parts);
}

void Weights::add_head(const Parts& parts, Norm norm) {
  require(used_ > 0 && layers.empty() && parts.empty() == shape.tied_head && int(norm.size()) == shape.hidden_size);
  head = shape.tied_head ? embedding : allocate(formats_.head, shape.vocab_size, shape.hidden_size);
  if (!shape.tied_head) head.pack(machine_, parts);
  final_norm = std::move(norm);
}

void Weights::add_layer(const Parts& qkv, const Parts& output, const Parts& gate_up, const Parts& down,
                        Norm attention_norm, Norm mlp_norm, Norm query_norm, Norm key_norm) {
  const int hidden = shape.hidden_size,
            head_norm = shape.layers.at(layers.size()).attention.qk_norm ? shape.head_size : 0;
  require(int(attention_norm.size()) == hidden && int(mlp_norm.size()) == hidden);
  require(int(query_norm.size()) == head_norm && int(key_norm.size()) == head_norm);
  LayerWeights& layer = allocate_layer();
  layer.norms = {attention_norm, mlp_norm, query_norm, key_norm};
  layer.qkv.pack(machine_, qkv);
  layer.output.pack(machine_, output);
  layer.gate_up.pack(machine_, gate_up, true);
  layer.down.pack(machine_, down);
}

void Weights::copy_part(const Weights& source) {
  require(source.is_complete() && source.shape == shape);
  if (final_norm.empty()) {
    embedding = source.embedding;
    head = allocate(formats_.head, shape.vocab_size, shape.hidden_size);
    head.pack(machine_, source.head);
    final_norm = source.final_norm;
    return;
  }
  LayerWeights& layer = allocate_layer();
  const LayerWeights& from = source.layers[layers.size() - 1];
  layer.norms = from.norms;
  layer.qkv.pack(machine_, from.qkv);
  layer.output.pack(machine_, from.output);
  layer.gate_up.pack(machine_, from.gate_up);
  layer.down.pack(machine_, from.down);
}

}  // namespace tideloop
