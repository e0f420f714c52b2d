#include "sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "numbers.h"

namespace tideloop {

constexpr int kSample = -1, kFailed = -1;

// Floats in order are these integers in order. The mapping is its own inverse.
static int32_t in_order(uint32_t bits) { return bits ^ (uint32_t(int32_t(bits) >> 31) >> 1); }

// The floor that keeps the best values until their `amount` reaches `goal`, and all ties. It bisects, as a few
// vector passes over the vocabulary cost less than one scalar pass.
static float find_floor(const Kernels& kernels, std::span<const float> values, float best, Amount amount, double goal) {
  int64_t low = in_order(bits_of(amount == Amount::count ? -FLT_MAX : 0.0f)), high = in_order(bits_of(best + 0.0f)) + 1;
  while (low + 1 < high) {
    const int64_t middle = std::midpoint(low, high);
    const float floor = float_of(in_order(middle));
    const double kept = kernels.amount_from(floor, amount, values.data(), values.size());
    if (kept >= goal && kept - (amount == Amount::count ? 1 : floor) < goal) return floor;  // none can be spared
    (kept >= goal ? low : high) = middle;
  }
  return float_of(in_order(low));
}

// The token at `draw` of the way through the weights from `floor` up, in id order.
static int pick(const Kernels& kernels, std::span<const float> weights, float floor, double draw) {
  constexpr int kStride = 1024;
  const int size = weights.size();
  auto stride_weight = [&](int start) {
    return kernels.amount_from(floor, Amount::sum, &weights[start], least(kStride, size - start));
  };
  double left = 0;
  for (int start = 0; start < size; start += kStride) left += stride_weight(start);
  left *= draw;
  int token = 0;
  for (float weight; token < size && (weight = stride_weight(token)) <= left; token += kStride) left -= weight;
  for (; token < size; ++token) {
    if (weights[token] >= floor && (left -= weights[token]) < 0) return token;
  }
  for (token = size - 1; weights[token] < floor;) --token;  // rounding carried it past the end
  return token;
}

// The best tokens in order, the lower id first among equals.
static void find_top(const float* logits, int size, std::span<int32_t> top) {
  auto better = [&](int a, int b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); };
  std::iota(top.begin(), top.end(), 0);
  std::ranges::make_heap(top, better);
  for (int token = top.size(); token < size; ++token) {
    if (logits[token] > logits[top.front()]) {
      std::ranges::pop_heap(top, better);
      top.back() = token;
      std::ranges::push_heap(top, better);
    }
  }
  std::ranges::sort_heap(top, better);
}

// A row's place in an ascending list of rows, or -1.
static ptrdiff_t place_of(int row, std::span<const int32_t> listed) {
  const auto found = std::ranges::lower_bound(listed, row);
  return found != listed.end() && *found == row ? found - listed.begin() : -1;
}

Sampler::Sampler(Machine& machine, int vocab_size)
    : machine_(machine),
      vocab_size_(vocab_size),
      padded_size_(round_up(vocab_size, kPanel)),
      mask_bytes_(round_up(vocab_size, 32) / 8),
      scratch_(vocab_size) {
  scratch_.reserve(2 * machine.pool.size());
}

void Sampler::check(const SamplingRows& rows, const Sampled& out) const {
  const size_t count = rows.target.size(), edits = rows.edit_tokens.size();
  auto within = [](auto values, int low, int high) {
    return std::ranges::all_of(values, [=](int value) { return low <= value && value <= high; });
  };
  bool valid = rows.edit_scales.size() == edits && rows.edit_biases.size() == edits &&
               out.top_tokens.size() == out.top_log_probs.size() && out.top_tokens.size() <= count * vocab_size_;
  for (size_t size : {rows.temperature.size(), rows.top_k.size(), rows.top_p.size(), rows.min_p.size(),
                      rows.draw.size(), rows.wants_log_prob.size(), rows.top_n.size(), rows.edit_starts.size() - 1,
                      out.tokens.size(), out.log_probs.size()}) {
    valid &= size == count;
  }
  valid &= within(rows.target, kSample, vocab_size_ - 1) && within(rows.edit_tokens, 0, vocab_size_ - 1) &&
           within(rows.edit_starts, 0, edits);
  valid &= rows.masks.size() == rows.masked_rows.size() * mask_bytes_ &&
           out.logits.size() == rows.exported_rows.size() * vocab_size_;
  if (!valid) throw std::invalid_argument("the sampling rows are inconsistent");
}

void Sampler::sample(const Rows& logits, int first_row, int count, const SamplingRows& rows, const Sampled& out) {
  machine_.pool.run(count, [&](int index, int thread) {
    sample_row(logits[index], first_row + index, rows, out, {scratch_[2 * thread], scratch_[2 * thread + 1]});
  });
}

void Sampler::sample_row(float* logits, int row, const SamplingRows& rows, const Sampled& out, Scratch scratch) const {
  const Kernels& kernels = machine_.kernels;
  if (const auto place = place_of(row, rows.exported_rows); place >= 0)
    std::copy_n(logits, vocab_size_, &out.logits[place * vocab_size_]);
  std::fill(logits + vocab_size_, logits + padded_size_, 0.0f);
  out.tokens[row] = kFailed;
  if (!kernels.all_finite(logits, padded_size_)) return;
  std::fill(logits + vocab_size_, logits + padded_size_, -INFINITY);
  const int token = out.tokens[row] =
      rows.target[row] == kSample ? choose(logits, row, rows, scratch) : rows.target[row];
  if (token == kFailed || !rows.wants_log_prob[row]) return;

  const float best = kernels.maximum(logits, padded_size_);
  const float log_total = std::log(kernels.exponentials(logits, best, 1, padded_size_, scratch.weights));
  out.log_probs[row] = logits[token] - best - log_total;
  const int width = out.top_tokens.size() / out.tokens.size(), top_n = least(rows.top_n[row], width);
  if (top_n <= 0) return;
  const auto top = out.top_tokens.subspan(size_t(row) * width, top_n);
  find_top(logits, vocab_size_, top);
  for (int i = 0; i < top_n; ++i) out.top_log_probs[size_t(row) * width + i] = logits[top[i]] - best - log_total;
}

const float* Sampler::edit(const float* logits, int row, const SamplingRows& rows, float* edited) const {
  const auto mask_place = place_of(row, rows.masked_rows);
  if (mask_place < 0 && rows.edit_starts[row] >= rows.edit_starts[row + 1]) return logits;
  std::copy_n(logits, padded_size_, edited);
  for (int edit = rows.edit_starts[row]; edit < rows.edit_starts[row + 1]; ++edit) {
    float& logit = edited[rows.edit_tokens[edit]];
    logit = (logit > 0 ? logit / rows.edit_scales[edit] : logit * rows.edit_scales[edit]) + rows.edit_biases[edit];
    if (std::isnan(logit)) return nullptr;
  }
  if (mask_place >= 0) {
    const uint8_t* mask = &rows.masks[mask_place * mask_bytes_];
    for (int token = 0; token < vocab_size_; ++token) {
      if (!(mask[token / 8] >> token % 8 & 1)) edited[token] = -INFINITY;
    }
  }
  return edited;
}

int Sampler::choose(const float* logits, int row, const SamplingRows& rows, Scratch scratch) const {
  const Kernels& kernels = machine_.kernels;
  logits = edit(logits, row, rows, scratch.edited);
  if (!logits) return kFailed;
  const float best = kernels.maximum(logits, padded_size_);
  if (!std::isfinite(best)) return kFailed;
  const float sharpness = 1 / rows.temperature[row], top_p = rows.top_p[row];
  const int top_k = rows.top_k[row];
  if (!(sharpness > 0 && sharpness < INFINITY) || top_k == 1)
    return std::find(logits, logits + vocab_size_, best) - logits;

  const std::span weights(scratch.weights, padded_size_);
  float total = kernels.exponentials(logits, best, sharpness, padded_size_, weights.data());
  if (0 < top_k && top_k < vocab_size_) {
    const float lowest = find_floor(kernels, {logits, weights.size()}, best, Amount::count, top_k);
    for (size_t token = 0; token < weights.size(); ++token) weights[token] *= logits[token] >= lowest;
    total = kernels.amount_from(0, Amount::sum, weights.data(), padded_size_);
  }
  // The best token weighs 1, so it is always kept.
  float floor = rows.min_p[row] > FLT_MIN ? std::min(rows.min_p[row], 1.0f) : FLT_MIN;
  if (0 < top_p && top_p < 1)
    floor = std::max(floor, find_floor(kernels, weights, 1, Amount::sum, double(top_p) * total));
  return pick(kernels, weights, floor, rows.draw[row]);
}

}  // namespace tideloop
