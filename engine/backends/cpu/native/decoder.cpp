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

Decoder::Decoder(Machine& machine, const Weights& weights, Format cache_format, int num_blocks)
    : machine_(machine),
      shape_(weights.shape),
      cache_format_(cache_format),
      num_blocks_(num_blocks),
      cache_(num_blocks * block_bytes(shape_, cache_format)),
      sampler_(machine, shape_.vocab_size),
      hidden_(shape_.hidden_size),
      normed_(shape_.hidden_size),
      qkv_(shape_.qkv_size()),
      mixed_(shape_.query_size()),
      gated_(std::ranges::max(shape_.layers, {}, [](const Layer& layer) { return layer.mlp.size; }).mlp.size),
      angles_(shape_.head_size),
      logits_(shape_.vocab_size) {
  if (!is_float(cache_format) || (cache_format == Format::bfloat16 && !machine.kernels.encodes_bfloat16)) {
    throw std::invalid_argument("these kernels cannot read a KV cache in that format");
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
  embed(weights.embedding, batch);
  plan_attention();
  plan_read_ahead(weights);
  for (int index = 0; index < shape_.num_layers(); ++index) {
    const LayerWeights& layer = weights.layers[index];
    normalize(layer.norms.attention, 0, rows(), layer.qkv);
    layer.qkv.multiply(machine_, normed_, rows(), Epilogue::store, qkv_, layer.output);
    machine_.read_ahead.stop();
    cache_keys_and_values(index, layer);
    // From here on, nothing reads a row that needs no logits.
    if (index == shape_.num_layers() - 1) keep_only(batch.logit_rows);
    if (rows() == 0) return;
    attend(index);
    if (index + 1 < shape_.num_layers()) {
      const HeadCache next = head_cache(index + 1, 0);
      machine_.read_ahead.start({next.base, next.block_bytes / shape_.num_layers()}, next.block_bytes);
    }
    layer.output.encode(machine_, mixed_, rows());
    layer.output.multiply(machine_, mixed_, rows(), Epilogue::add, hidden_, layer.gate_up);
    feed_forward(layer, index + 1 < shape_.num_layers() ? weights.layers[index + 1].qkv : weights.head);
  }
  for (int first = 0; first < rows(); first += kLogitSlice) {
    const int count = least(kLogitSlice, rows() - first);
    normalize(weights.final_norm, first, count, weights.head);
    weights.head.multiply(machine_, normed_, count, Epilogue::store, logits_, weights.layers[0].qkv);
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
  for (int block : batch.blocks) require(0 <= block && block < num_blocks_);
  for (int previous = -1; int row : batch.logit_rows) require(previous < row && row < count), previous = row;
  tokens_.clear();
  for (size_t sequence = 0; sequence + 1 < batch.token_starts.size(); ++sequence) {
    const int first_block = batch.block_starts[sequence], blocks = batch.block_starts[sequence + 1] - first_block;
    for (int row = batch.token_starts[sequence]; row < batch.token_starts[sequence + 1]; ++row) {
      require(batch.positions[row] >= 0 && batch.positions[row] / kBlockTokens < blocks);
      tokens_.push_back({batch.positions[row], &batch.blocks[first_block]});
    }
  }
}

void Decoder::embed(const Matrix& embedding, const Batch& batch) {
  for (Rows* buffer : {&hidden_, &normed_, &qkv_, &mixed_, &gated_, &angles_}) buffer->reserve(rows());
  machine_.for_each_row(rows(),
                        [&](int row) { embedding.read_column(machine_.kernels, batch.tokens[row], hidden_[row]); });
  angles_of_ = nullptr;
}

void Decoder::plan_attention() {
  const int group = shape_.num_heads / shape_.num_kv_heads, longest_run = most(1, kAttentionRows / group);
  int positions = 0;
  runs_.clear();
  for (int row = 0; row < rows(); ++row) {
    const Token& token = tokens_[row];
    const bool follows =
        row > 0 && token.blocks == tokens_[row - 1].blocks && token.position == tokens_[row - 1].position + 1;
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

void Decoder::plan_read_ahead(const Weights& weights) {
  std::vector<int32_t>& wanted = machine_.read_ahead.blocks;
  wanted.clear();
  if (weights.bytes() / shape_.num_layers() > kReadAheadLayerBytes) return;
  for (const auto [row, tokens] : runs_) {
    const auto [position, blocks] = tokens_[row];
    if (tokens == 1) wanted.insert(wanted.end(), blocks, blocks + ceil_div(position, kBlockTokens));
  }
}

void Decoder::keep_only(std::span<const int32_t> kept) {
  for (size_t row = 0; row < kept.size(); ++row) {
    if (size_t(kept[row]) == row) continue;
    tokens_[row] = tokens_[kept[row]];
    std::copy_n(hidden_[kept[row]], hidden_.width, hidden_[row]);
    std::copy_n(qkv_[kept[row]], shape_.query_size(), qkv_[row]);
  }
  tokens_.resize(kept.size());
  plan_attention();
}

void Decoder::normalize(const Norm& weight, int first_row, int count, const Matrix& next) {
  machine_.for_each_row(count, [&](int row) {
    machine_.kernels.rms_norm(hidden_[first_row + row], weight.data(), shape_.norm_epsilon, hidden_.width,
                              normed_[row]);
    next.encode(machine_.kernels, normed_[row]);
  });
}

HeadCache Decoder::head_cache(int layer, int kv_head) const {
  const size_t offset = (layer * shape_.num_kv_heads + kv_head) * head_bytes(cache_format_, shape_.head_size);
  return {cache_format_, shape_.head_size, cache_.data() + offset, block_bytes(shape_, cache_format_)};
}

void Decoder::cache_keys_and_values(int index, const LayerWeights& layer) {
  const Kernels& kernels = machine_.kernels;
  const auto& attention = shape_.layers[index].attention;
  const int size = shape_.head_size;
  const bool needs_angles = attention.rope && (!angles_of_ || *angles_of_ != *attention.rope);
  if (needs_angles) angles_of_ = &*attention.rope;
  machine_.for_each_row(rows(), [&](int row) {
    const auto [position, blocks] = tokens_[row];
    for (int i = 0; needs_angles && i < size / 2; ++i) {
      const float angle = position * angles_of_->frequencies[i];
      angles_[row][i] = std::cos(angle) * angles_of_->scale;
      angles_[row][size / 2 + i] = std::sin(angle) * angles_of_->scale;
    }
    for (int head = 0; head < shape_.num_heads + shape_.num_kv_heads; ++head) {
      float* values = qkv_[row] + head * size;
      const Norm& norm = head < shape_.num_heads ? layer.norms.query : layer.norms.key;
      if (attention.qk_norm) kernels.rms_norm(values, norm.data(), shape_.norm_epsilon, size, values);
      if (attention.rope) kernels.rotate(values, angles_[row], angles_[row] + size / 2, size);
    }
    const bool is_last = row + 1 == rows() || tokens_[row + 1].blocks != blocks;
    for (int head = 0; head < shape_.num_kv_heads; ++head) {
      const float* key = qkv_[row] + shape_.query_size() + head * size;
      kernels.write_cache(head_cache(index, head), blocks[position / kBlockTokens], position % kBlockTokens, is_last,
                          key, key + shape_.key_size());
    }
  });
}

AttentionJob Decoder::attention_job(int layer, int task, int slot) const {
  const int group = shape_.num_heads / shape_.num_kv_heads, window = shape_.layers[layer].attention.window;
  const int head = task % shape_.num_kv_heads, column = head * group * shape_.head_size;
  const auto [row, tokens] = runs_[task / shape_.num_kv_heads];  // a block's heads lie side by side
  float* partials = reinterpret_cast<float*>(partials_.data()) + slot * slot_floats_;
  return {head_cache(layer, head),
          tokens_[row].blocks,
          group,
          window,
          tokens_[row].position,
          tokens,
          qkv_[row] + column,
          qkv_.stride,
          mixed_[row] + column,
          mixed_.stride,
          partials};
}

void Decoder::attend(int layer) {
  const Kernels& kernels = machine_.kernels;
  const int jobs = shape_.num_kv_heads * runs_.size();
  const size_t scratch_bytes = scratch_.size() / machine_.pool.size();
  auto scratch = [&](int thread) { return reinterpret_cast<float*>(scratch_.data() + thread * scratch_bytes); };
  if (splits_context_) {
    machine_.pool.run(jobs * segments_, [&](int task, int thread) {
      const AttentionJob job = attention_job(layer, task / segments_, task / segments_);
      const int segment = first_segment(job) + task % segments_;
      if (segment < end_segment(job)) kernels.attend(job, segment, scratch(thread));
    });
    machine_.for_each_row(jobs, [&](int task) { kernels.merge_segments(attention_job(layer, task, task)); });
    return;
  }
  machine_.pool.run(jobs, [&](int task, int thread) {
    const AttentionJob job = attention_job(layer, task, thread);
    for (int segment = first_segment(job); segment < end_segment(job); ++segment) {
      kernels.attend(job, segment, scratch(thread));
    }
    kernels.merge_segments(job);
  });
}

void Decoder::feed_forward(const LayerWeights& layer, const Matrix& next) {
  normalize(layer.norms.mlp, 0, rows(), layer.gate_up);
  const bool narrow = layer.down.takes_bfloat16(machine_.kernels);
  layer.gate_up.multiply(machine_, normed_, rows(), narrow ? Epilogue::gate_to_bfloat16 : Epilogue::gate, gated_,
                         layer.down);
  if (!narrow) layer.down.encode(machine_, gated_, rows());
  layer.down.multiply(machine_, gated_, rows(), Epilogue::add, hidden_, next);
}

}  // namespace tideloop
