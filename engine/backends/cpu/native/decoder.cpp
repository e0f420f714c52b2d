#include "decoder.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace tideloop {

constexpr int kLogitSlice = 64;     // rows of logits held at once
constexpr int kAttentionRows = 24;  // queries that share one pass over the keys and values
constexpr int kJobsPerThread = 4;   // with fewer attention jobs, threads would wait for each other
// A larger layer's weights push what was read ahead out of the cache.
constexpr size_t kReadAheadLayerBytes = 12 << 20;
constexpr size_t kMostWarmBytes = 32 << 20, kPageBytes = 4096;

static void require(bool condition) {
  if (!condition) throw std::invalid_argument("the batch is inconsistent");
}

Decoder::Decoder(Machine& machine, const Weights& weights, CacheLayout layout, Format cache_format, int num_blocks)
    : machine_(machine),
      shape_(weights.shape),
      layout_(std::move(layout)),
      cache_format_(cache_format),
      num_blocks_(num_blocks),
      cache_(num_blocks * block_bytes(shape_, layout_, cache_format)),
      sampler_(machine, shape_.vocab_size),
      mixture_(machine, shape_),
      adapters_(machine),
      tables_(layout_.windows.size()),
      hidden_(shape_.hidden_size),
      normed_(shape_.hidden_size),
      qkv_(shape_.qkv_size()),
      mixed_(shape_.query_size()),
      gated_(widest_mlp(shape_)),
      update_(shape_.hidden_size),
      angles_(shape_.head_size),
      logits_(shape_.vocab_size) {
  if (!is_float(cache_format) || (cache_format == Format::bfloat16 && !machine.kernels.encodes_bfloat16)) {
    throw std::invalid_argument("these kernels cannot read a KV cache in that format");
  }
  for (int layer = 0; layer < shape_.num_layers(); ++layer) {
    const int kept = layout_.windows.at(layout_.groups.at(layer)), slot = layout_.slots.at(layer);
    if ((kept && kept != shape_.layers[layer].attention.window) || slot < 0 || slot >= layout_.layers_per_block) {
      throw std::invalid_argument("the cache's layout does not fit the model");
    }
  }
  logits_.reserve(kLogitSlice);
  // A first write to a page stalls every thread of a step, and the pool's first blocks are sure to be used.
  const size_t warm_bytes = std::min({cache_.size(), weights.bytes(), kMostWarmBytes});
  machine.pool.run(warm_bytes / kPageBytes, [&](int page, int) { cache_.data()[page * kPageBytes] = 0; });
}

void Decoder::step(const Weights& weights, const Batch& batch, const SamplingRows& sampling, const Sampled& out) {
  if (!weights.is_complete() || weights.shape != shape_) throw std::invalid_argument("these weights do not fit");
  sampler_.check(sampling, out);
  require(sampling.target.size() == batch.logit_rows.size());
  read_batch(batch);
  embed(weights.embedding);
  plan_attention();
  plan_adapters();
  const bool reads_ahead = weights.bytes() / shape_.num_layers() <= kReadAheadLayerBytes;
  for (int index = 0; index < shape_.num_layers(); ++index) {
    const LayerWeights& layer = weights.layers[index];
    const LoraProduct* lora = normalize_and_reduce(layer.vectors.attention_norm, index, Role::qkv, layer.qkv);
    layer.qkv.multiply(machine_, normed_, rows(), Epilogue::store, qkv_, layer.output, {}, lora);
    machine_.read_ahead.stop();
    cache_keys_and_values(index, layer.vectors);
    // From here on, nothing reads a row that needs no logits.
    if (index == shape_.num_layers() - 1) keep_logit_rows();
    if (rows() == 0) return;
    attend(index, layer.vectors.sinks);
    if (reads_ahead && index + 1 < shape_.num_layers()) start_read_ahead(index + 1);
    lora = reduce_and_encode(mixed_, index, Role::output, layer.output);
    add_product(layer.output, mixed_, lora, layer.vectors.attention_post_norm,
                shape_.layers[index].experts() ? layer.router : layer.mlps[0].gate_up);
    feed_forward(index, layer, index + 1 < shape_.num_layers() ? weights.layers[index + 1].qkv : weights.head);
  }
  if (!batch.adapters.empty()) sort_by_logit_row();
  for (int first = 0; first < rows(); first += kLogitSlice) {
    const int count = least(kLogitSlice, rows() - first);
    normalize(weights.final_norm, first, count, weights.head);
    weights.head.multiply(machine_, normed_, count, Epilogue::store, logits_, weights.layers[0].qkv);
    if (const float cap = shape_.logit_soft_cap) {
      machine_.pool.run(
          count, [&](int row, int) { machine_.kernels.soft_cap(logits_[row], cap, round_up(logits_.width, kPanel)); });
    }
    sampler_.sample(logits_, first, count, sampling, out);
  }
}

// Checks every index here, so that the kernels need not.
void Decoder::read_batch(const Batch& batch) {
  const int count = batch.tokens.size();
  require(count > 0 && int(batch.positions.size()) == count && batch.token_starts.size() == batch.block_starts.size());
  require(batch.token_starts.size() > 1 && batch.token_starts.front() == 0 && batch.token_starts.back() == count);
  require(batch.block_starts.front() == 0 && batch.block_starts.back() == int(batch.blocks.size()));
  require(std::ranges::is_sorted(batch.token_starts) && std::ranges::is_sorted(batch.block_starts));
  for (int token : batch.tokens) require(0 <= token && token < shape_.vocab_size);
  for (int block : batch.blocks) require(block < num_blocks_);
  for (int previous = -1; int row : batch.logit_rows) require(previous < row && row < count), previous = row;
  const int groups = tables_.size();
  for (int start : batch.block_starts) require(start % groups == 0);
  for (int group = 0; group < groups; ++group) {
    tables_[group].resize(batch.blocks.size() / groups);
    for (size_t i = 0; i < tables_[group].size(); ++i) tables_[group][i] = batch.blocks[i * groups + group];
  }
  require(batch.adapters.empty() || batch.adapters.size() + 1 == batch.token_starts.size());
  tokens_.clear();
  for (size_t sequence = 0; sequence + 1 < batch.token_starts.size(); ++sequence) {
    const Lora* adapter = batch.adapters.empty() ? nullptr : batch.adapters[sequence];
    const int table = batch.block_starts[sequence] / groups, end = batch.block_starts[sequence + 1] / groups;
    int earliest = (end - table) * kBlockTokens;
    for (int row = batch.token_starts[sequence]; row < batch.token_starts[sequence + 1]; ++row) {
      require(batch.positions[row] >= 0 && table + batch.positions[row] / kBlockTokens < end);
      tokens_.push_back({batch.positions[row], table, batch.tokens[row], -1, adapter});
      earliest = least(earliest, batch.positions[row]);
    }
    for (int group = 0; group < groups; ++group) {
      const int first = table + first_visible(earliest, layout_.windows[group]) / kBlockTokens;
      for (int i = first; i < end; ++i) require(tables_[group][i] >= 0);
    }
  }
  for (int index = 0; int row : batch.logit_rows) tokens_[row].logit_row = index++;
  if (!batch.adapters.empty()) std::ranges::stable_sort(tokens_, {}, &Token::adapter);
}

void Decoder::embed(const Matrix& embedding) {
  for (Rows* buffer : {&hidden_, &normed_, &qkv_, &mixed_, &gated_, &update_, &angles_}) buffer->reserve(rows());
  machine_.for_each_row(rows(), [&](int row) {
    embedding.read_column(machine_.kernels, tokens_[row].id, hidden_[row]);
    for (float& value : std::span(hidden_[row], hidden_.width)) value *= shape_.embedding_scale;
  });
  angles_of_ = nullptr;
}

void Decoder::plan_attention() {
  const int group = shape_.num_heads / shape_.num_kv_heads, longest_run = most(1, kAttentionRows / group);
  int positions = 0;
  runs_.clear();
  for (int row = 0; row < rows(); ++row) {
    const Token& token = tokens_[row];
    const bool follows =
        row > 0 && token.table == tokens_[row - 1].table && token.position == tokens_[row - 1].position + 1;
    if (!follows || runs_.back().tokens == longest_run) runs_.push_back({row, 0});
    ++runs_.back().tokens;
    positions = most(positions, token.position + 1);
  }
  const int threads = machine_.pool.size(), jobs = shape_.num_kv_heads * runs_.size();
  segments_ = ceil_div(positions, kSegment);
  splits_context_ = segments_ > 1 && threads > 1 && jobs < kJobsPerThread * threads;
  slot_floats_ = segments_ * partial_floats(longest_run * group, shape_.head_size);
  auto reserve = [](Pages& pages, size_t floats) {
    if (floats * sizeof(float) > pages.size()) pages = Pages(floats * sizeof(float));
  };
  reserve(scratch_, threads * scratch_floats(longest_run * group, shape_.head_size));
  reserve(partials_, slot_floats_ * (splits_context_ ? jobs : threads));
}

void Decoder::plan_adapters() {
  adapters_.clear();
  for (int row = 0; row < rows(); ++row) {
    const Lora* adapter = tokens_[row].adapter;
    require(!adapter || (row > 0 && adapter == tokens_[row - 1].adapter) || adapter->shape == shape_);
    adapters_.add(adapter, row);
  }
}

void Decoder::start_read_ahead(int layer) {
  std::vector<int32_t>& wanted = machine_.read_ahead.blocks;
  wanted.clear();
  for (const auto [row, tokens] : runs_) {
    const int position = tokens_[row].position;
    const int first = first_visible(position, shape_.layers[layer].attention.window) / kBlockTokens;
    const int32_t* table = blocks(layer, row);
    if (tokens == 1) wanted.insert(wanted.end(), table + first, table + ceil_div(position, kBlockTokens));
  }
  const HeadCache cache = head_cache(layer, 0);
  machine_.read_ahead.start({cache.base, cache.block_bytes / layout_.layers_per_block}, cache.block_bytes);
}

void Decoder::keep_logit_rows() {
  int kept = 0;
  for (int row = 0; row < rows(); ++row) {
    if (tokens_[row].logit_row < 0 || kept++ == row) continue;
    tokens_[kept - 1] = tokens_[row];
    std::copy_n(hidden_[row], hidden_.width, hidden_[kept - 1]);
    std::copy_n(qkv_[row], shape_.query_size(), qkv_[kept - 1]);
  }
  tokens_.resize(kept);
  plan_attention();
  plan_adapters();
}

void Decoder::sort_by_logit_row() {
  for (int row = 0; row < rows(); ++row) std::copy_n(hidden_[row], hidden_.width, update_[tokens_[row].logit_row]);
  std::copy_n(update_[0], rows() * update_.stride, hidden_[0]);
}

// With no weight, it only copies.
void Decoder::normalize(const Vector& weight, int first_row, int count, const Matrix& next) {
  machine_.for_each_row(count, [&](int row) {
    const float* in = hidden_[first_row + row];
    if (weight.empty()) std::copy_n(in, hidden_.width, normed_[row]);
    if (!weight.empty()) machine_.kernels.rms_norm(in, weight.data(), shape_.norm_epsilon, hidden_.width, normed_[row]);
    next.encode(machine_.kernels, normed_[row]);
  });
}

const LoraProduct* Decoder::normalize_and_reduce(const Vector& weight, int layer, Role role, const Matrix& matrix) {
  // A matrix of nothing leaves the rows as floats.
  static const Matrix kPlain;
  normalize(weight, 0, rows(), adapters_.empty() ? matrix : kPlain);
  return adapters_.empty() ? nullptr : reduce_and_encode(normed_, layer, role, matrix);
}

const LoraProduct* Decoder::reduce_and_encode(const Rows& in, int layer, Role role, const Matrix& matrix) {
  const LoraProduct* lora = adapters_.reduce(layer, role, in);
  matrix.encode(machine_, in, rows());
  return lora;
}

HeadCache Decoder::head_cache(int layer, int kv_head) const {
  const size_t index = layout_.slots[layer] * shape_.num_kv_heads + kv_head;
  return {cache_format_, shape_.head_size, cache_.data() + index * head_bytes(cache_format_, shape_.head_size),
          block_bytes(shape_, layout_, cache_format_)};
}

void Decoder::cache_keys_and_values(int index, const LayerVectors& vectors) {
  const Kernels& kernels = machine_.kernels;
  const auto& attention = shape_.layers[index].attention;
  const int size = shape_.head_size, pairs = attention.rope ? attention.rope->frequencies.size() : 0;
  const bool needs_angles = attention.rope && (!angles_of_ || *angles_of_ != *attention.rope);
  if (needs_angles) angles_of_ = &*attention.rope;
  // A norm's weight is as long as a head or as the whole projection.
  auto normalize_parts = [&](float* values, int count, const Vector& norm) {
    for (int i = 0; !norm.empty() && i < count; i += norm.size()) {
      kernels.rms_norm(values + i, norm.data(), shape_.norm_epsilon, norm.size(), values + i);
    }
  };
  machine_.for_each_row(rows(), [&](int row) {
    const int position = tokens_[row].position, table = tokens_[row].table;
    float *queries = qkv_[row], *keys = queries + shape_.query_size();
    for (int i = 0; needs_angles && i < pairs; ++i) {
      const float angle = position * angles_of_->frequencies[i];
      angles_[row][i] = std::cos(angle) * angles_of_->scale;
      angles_[row][pairs + i] = std::sin(angle) * angles_of_->scale;
    }
    normalize_parts(queries, shape_.query_size(), vectors.query_norm);
    normalize_parts(keys, shape_.key_size(), vectors.key_norm);
    for (int head = 0; pairs && head < shape_.num_heads + shape_.num_kv_heads; ++head) {
      kernels.rotate(queries + head * size, angles_[row], angles_[row] + pairs, 2 * pairs);
    }
    if (const auto& scaling = attention.length_scaling) {
      const float factor = 1 + scaling->rate * std::log1p(float(position / scaling->period));
      for (float& value : std::span(queries, keys)) value *= factor;
    }
    const bool is_last = row + 1 == rows() || tokens_[row + 1].table != table;
    for (int head = 0; head < shape_.num_kv_heads; ++head) {
      const float* key = keys + head * size;
      kernels.write_cache(head_cache(index, head), blocks(index, row)[position / kBlockTokens], position % kBlockTokens,
                          is_last, key, key + shape_.key_size());
    }
  });
}

AttentionJob Decoder::attention_job(int layer, const Vector& sinks, int task, int slot) const {
  const Attention& attention = shape_.layers[layer].attention;
  const int group = shape_.num_heads / shape_.num_kv_heads;
  const int head = task % shape_.num_kv_heads, column = head * group * shape_.head_size;
  const auto [row, tokens] = runs_[task / shape_.num_kv_heads];  // a block's heads lie side by side
  float* partials = reinterpret_cast<float*>(partials_.data()) + slot * slot_floats_;
  return {head_cache(layer, head),
          blocks(layer, row),
          group,
          attention.window,
          attention.scale,
          attention.soft_cap,
          sinks.empty() ? nullptr : &sinks[head * group],
          tokens_[row].position,
          tokens,
          qkv_[row] + column,
          qkv_.stride,
          mixed_[row] + column,
          mixed_.stride,
          partials};
}

void Decoder::attend(int layer, const Vector& sinks) {
  const Kernels& kernels = machine_.kernels;
  const int jobs = shape_.num_kv_heads * runs_.size();
  const size_t scratch_bytes = scratch_.size() / machine_.pool.size();
  auto scratch = [&](int thread) { return reinterpret_cast<float*>(scratch_.data() + thread * scratch_bytes); };
  if (splits_context_) {
    machine_.pool.run(jobs * segments_, [&](int task, int thread) {
      const AttentionJob job = attention_job(layer, sinks, task / segments_, task / segments_);
      const int segment = first_segment(job) + task % segments_;
      if (segment < end_segment(job)) kernels.attend(job, segment, scratch(thread));
    });
    machine_.for_each_row(jobs, [&](int task) { kernels.merge_segments(attention_job(layer, sinks, task, task)); });
    return;
  }
  machine_.pool.run(jobs, [&](int task, int thread) {
    const AttentionJob job = attention_job(layer, sinks, task, thread);
    for (int segment = first_segment(job); segment < end_segment(job); ++segment) {
      kernels.attend(job, segment, scratch(thread));
    }
    kernels.merge_segments(job);
  });
}

void Decoder::feed_forward(int index, const LayerWeights& layer, const Matrix& next) {
  if (const Experts* experts = shape_.layers[index].experts()) {
    normalize(layer.vectors.mlp_norm, 0, rows(), layer.router);
    mixture_.run(*experts, layer, normed_, rows(), update_, next);
    return add_update(layer.vectors.mlp_post_norm);
  }
  const auto& [gate_up, down] = layer.mlps[0];
  const LoraProduct* lora = normalize_and_reduce(layer.vectors.mlp_norm, index, Role::gate_up, gate_up);
  const bool narrow = down.takes_bfloat16(machine_.kernels) && adapters_.empty();
  gate_up.multiply(machine_, normed_, rows(), narrow ? Epilogue::gate_to_bfloat16 : Epilogue::gate, gated_, down,
                   shape_.activation, lora);
  lora = narrow ? nullptr : reduce_and_encode(gated_, index, Role::down, down);
  add_product(down, gated_, lora, layer.vectors.mlp_post_norm, next);
}

void Decoder::add_product(const Matrix& matrix, const Rows& in, const LoraProduct* lora, const Vector& post_norm,
                          const Matrix& next) {
  if (post_norm.empty() && shape_.residual_scale == 1) {
    return matrix.multiply(machine_, in, rows(), Epilogue::add, hidden_, next, {}, lora);
  }
  matrix.multiply(machine_, in, rows(), Epilogue::store, update_, next, {}, lora);
  add_update(post_norm);
}

void Decoder::add_update(const Vector& post_norm) {
  machine_.for_each_row(rows(), [&](int row) {
    float* update = update_[row];
    if (!post_norm.empty())
      machine_.kernels.rms_norm(update, post_norm.data(), shape_.norm_epsilon, update_.width, update);
    machine_.kernels.add_scaled(update, shape_.residual_scale, update_.width, hidden_[row]);
  });
}

}  // namespace tideloop
