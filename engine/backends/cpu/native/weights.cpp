#include "weights.h"

#include <stdexcept>

namespace tideloop {

static void require(bool condition) {
  if (!condition) throw std::invalid_argument("the weights do not fit the model's shape");
}

Weights::Weights(Machine& machine, Architecture architecture, Format format)
    : shape(std::move(architecture)), machine_(machine), format_(format) {
  require(shape.num_layers() > 0 && shape.num_kv_heads > 0 && shape.num_heads % shape.num_kv_heads == 0);
  const int hidden = shape.hidden_size;
  size_t bytes = 2 * Matrix::bytes(format, shape.vocab_size, hidden);
  for (const auto& [attention, mlp] : shape.layers) {
    require(attention.window >= 0);
    require(!attention.rope || 2 * attention.rope->frequencies.size() == size_t(shape.head_size));
    bytes += Matrix::bytes(format, shape.qkv_size(), hidden) + Matrix::bytes(format, hidden, shape.query_size()) +
             Matrix::bytes(format, mlp.gate_up_size(), hidden) + Matrix::bytes(format, hidden, mlp.size);
  }
  pages_ = Pages(bytes);
}

Matrix Weights::pack(const Parts& parts, int outputs, int inputs, bool interleave) {
  Matrix matrix(format_, outputs, inputs, pages_.data() + used_);
  used_ += Matrix::bytes(format_, outputs, inputs);
  require(used_ <= pages_.size() && !parts.empty());
  for (int column = 0; const Linear& part : parts) {
    matrix.pack(machine_, part, column, interleave);
    column += interleave ? kPanel / 2 : part.outputs;
  }
  return matrix;
}

void Weights::add_embedding(const Parts& parts) { embedding = pack(parts, shape.vocab_size, shape.hidden_size); }

void Weights::add_head(const Parts& parts, Norm norm) {
  require(used_ > 0 && layers.empty() && parts.empty() == shape.tied_head && int(norm.size()) == shape.hidden_size);
  head = shape.tied_head ? embedding : pack(parts, shape.vocab_size, shape.hidden_size);
  final_norm = std::move(norm);
}

void Weights::add_layer(const Parts& qkv, const Parts& output, const Parts& gate_up, const Parts& down,
                        Norm attention_norm, Norm mlp_norm, Norm query_norm, Norm key_norm) {
  const auto& [attention, mlp] = shape.layers.at(layers.size());
  const int hidden = shape.hidden_size, head_norm = attention.qk_norm ? shape.head_size : 0;
  require(int(attention_norm.size()) == hidden && int(mlp_norm.size()) == hidden);
  require(int(query_norm.size()) == head_norm && int(key_norm.size()) == head_norm);
  layers.push_back({attention_norm, mlp_norm, query_norm, key_norm, pack(qkv, shape.qkv_size(), hidden),
                    pack(output, hidden, shape.query_size()), pack(gate_up, mlp.gate_up_size(), hidden, true),
                    pack(down, hidden, mlp.size)});
}

}  // namespace tideloop
