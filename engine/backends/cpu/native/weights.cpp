#include "weights.h"

#include <stdexcept>

namespace tideloop {

static void require(bool condition) {
  if (!condition) throw std::invalid_argument("the weights do not fit the model's shape");
}

// A rounded router would choose other experts, and it is small.
constexpr Format kRouterFormat = Format::float32;
constexpr size_t kCopyBytes = 32 << 20;

static int router_size(const Layer& layer) { return layer.experts() ? layer.experts()->total() : 0; }

size_t Weights::bytes(const Architecture& shape, Formats formats) {
  const int hidden = shape.hidden_size;
  size_t bytes = (shape.tied_head ? 1 : 2) * Matrix::bytes({formats.head}, shape.vocab_size, hidden);
  for (const Layer& layer : shape.layers) {
    bytes += Matrix::bytes({formats.qkv}, shape.qkv_size(), hidden) +
             Matrix::bytes({formats.output}, hidden, shape.query_size()) +
             Matrix::bytes({kRouterFormat}, router_size(layer), hidden);
    for (int index = 0; index < layer.num_mlps(); ++index) {
      const int size = layer.mlp_size(index);
      bytes +=
          Matrix::bytes({formats.gate_up}, gate_up_size(size), hidden) + Matrix::bytes({formats.down}, hidden, size);
    }
  }
  return bytes;
}

Weights::Weights(Machine& machine, Architecture architecture, Formats formats)
    : shape(std::move(architecture)), machine_(machine), formats_(formats), pages_(bytes(shape, formats)) {
  require(shape.num_layers() > 0 && shape.num_kv_heads > 0 && shape.num_heads % shape.num_kv_heads == 0);
  for (const Layer& layer : shape.layers) {
    const Attention& attention = layer.attention;
    require(attention.window >= 0 && attention.scale > 0);
    require(!attention.rope || 2 * attention.rope->frequencies.size() <= size_t(shape.head_size));
    require(!attention.length_scaling || attention.length_scaling->period > 0);
    if (const Experts* experts = layer.experts())
      require(0 < experts->per_token && experts->per_token <= experts->count);
  }
}

Matrix Weights::allocate(Format format, int outputs, int inputs, const Parts& parts) {
  const Storage storage = Matrix::storage_for(parts, format);
  Matrix matrix(storage, outputs, inputs, pages_.data() + used_);
  used_ += Matrix::bytes(storage, outputs, inputs);
  require(used_ <= pages_.size());
  return matrix;
}

LayerWeights& Weights::allocate_layer(LayerVectors vectors, const Parts& qkv, const Parts& output) {
  require(!final_norm.empty() && !is_complete() && !lacks_mlp());
  const Layer& layer = shape.layers[layers.size()];
  const int hidden = shape.hidden_size;
  auto expect = [](const Vector& vector, bool is_present, int size) {
    require(int(vector.size()) == is_present * size);
  };
  for (const Vector* norm : {&vectors.attention_norm, &vectors.mlp_norm}) expect(*norm, shape.pre_norm, hidden);
  for (const Vector* norm : {&vectors.attention_post_norm, &vectors.mlp_post_norm})
    expect(*norm, shape.post_norm, hidden);
  const QkNorm qk_norm = layer.attention.qk_norm;
  expect(vectors.query_norm, qk_norm != QkNorm::none, qk_norm == QkNorm::head ? shape.head_size : shape.query_size());
  expect(vectors.key_norm, qk_norm != QkNorm::none, qk_norm == QkNorm::head ? shape.head_size : shape.key_size());
  expect(vectors.sinks, layer.attention.sinks, shape.num_heads);
  return layers.emplace_back(LayerWeights{std::move(vectors),
                                          allocate(formats_.qkv, shape.qkv_size(), hidden, qkv),
                                          allocate(formats_.output, hidden, shape.query_size(), output),
                                          allocate(kRouterFormat, router_size(layer), hidden),
                                          {}});
}

MlpWeights& Weights::allocate_mlp(const Parts& gate_up, const Parts& down) {
  require(lacks_mlp());
  std::vector<MlpWeights>& mlps = layers.back().mlps;
  const int size = shape.layers[layers.size() - 1].mlp_size(mlps.size());
  return mlps.emplace_back(MlpWeights{allocate(formats_.gate_up, gate_up_size(size), shape.hidden_size, gate_up),
                                      allocate(formats_.down, shape.hidden_size, size, down)});
}

void Weights::add_embedding(const Parts& parts) {
  embedding = allocate(formats_.head, shape.vocab_size, shape.hidden_size, parts);
  embedding.pack(machine_, parts);
}

void Weights::add_head(const Parts& parts, Vector norm) {
  require(used_ > 0 && layers.empty() && parts.empty() == shape.tied_head && int(norm.size()) == shape.hidden_size);
  head = shape.tied_head ? embedding : allocate(formats_.head, shape.vocab_size, shape.hidden_size, parts);
  if (!shape.tied_head) head.pack(machine_, parts);
  final_norm = std::move(norm);
}

void Weights::add_layer(LayerVectors vectors, const Parts& qkv, const Parts& output, const Parts& router) {
  LayerWeights& layer = allocate_layer(std::move(vectors), qkv, output);
  layer.qkv.pack(machine_, qkv);
  layer.output.pack(machine_, output);
  layer.router.pack(machine_, router);
}

void Weights::add_mlp(const Parts& gate_up, const Parts& down) {
  MlpWeights& mlp = allocate_mlp(gate_up, down);
  mlp.gate_up.pack(machine_, gate_up, true);
  mlp.down.pack(machine_, down);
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
  if (!lacks_mlp()) {
    const LayerWeights& from = source.layers.at(layers.size());
    LayerWeights& layer = allocate_layer(from.vectors);
    layer.qkv.pack(machine_, from.qkv);
    layer.output.pack(machine_, from.output);
    layer.router.pack(machine_, from.router);
  }
  // A step waits for this call, so it takes only so much of a layer of experts.
  for (const size_t start = used_; lacks_mlp() && used_ - start < kCopyBytes;) {
    const MlpWeights& from = source.layers[layers.size() - 1].mlps[layers.back().mlps.size()];
    MlpWeights& mlp = allocate_mlp();
    mlp.gate_up.pack(machine_, from.gate_up);
    mlp.down.pack(machine_, from.down);
  }
}

}  // namespace tideloop
