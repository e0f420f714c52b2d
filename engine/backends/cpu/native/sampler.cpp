#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "numbers.h"

namespace tideloop {

constexpr int kSample = -1, kFailed = -1;

// Tokens still in the running, in id order.
using Candidates = std::span<int32_t>;

template <class Keep>
static Candidates filter(Candidates tokens, Keep keep) {
  size_t count = 0;
  for (int32_t token : tokens) {
    tokens[count] = token;
    count += keep(token);  // no branch to mispredict
  }
  return tokens.first(count);
}

static double total_weight(Candidates tokens, const float* weights) {
  return std::accumulate(tokens.begin(), tokens.end(), 0.0,
                         [&](double sum, int token) { return sum + weights[token]; });
}

// Keeps the best tokens until their `amount` reaches `goal`, and all ties. The cut-off is found a
// digit at a time, from histograms of the scores' bits.
template <class Amount>
static Candidates keep_best(Candidates tokens, const float* scores, double goal, int32_t* spare, Amount amount) {
  auto rank = [&](int token) {  // an integer that is lower for a higher score
    const uint32_t bits = bits_of(scores[token] + 0.0f);
    return bits ^ ((int32_t(~bits) >> 31) & 0x7fffffff);
  };
  Candidates undecided(spare, tokens.size());
  std::ranges::copy(tokens, spare);
  for (int shift : {21, 10, 0}) {
    constexpr uint32_t kDigits = 2048;
    double histogram[kDigits] = {};
    for (int token : undecided) histogram[rank(token) >> shift & (kDigits - 1)] += amount(token);
    uint32_t last = kDigits - 1, digit = 0;
    while (last > 0 && histogram[last] == 0) --last;  // rounding must not carry the search past the end
    while (digit < last && histogram[digit] < goal) goal -= histogram[digit++];
    undecided = filter(undecided, [&](int token) { return (rank(token) >> shift & (kDigits - 1)) == digit; });
  }
  const float cut_off = scores[undecided[0]];
  return filter(tokens, [&](int token) { return scores[token] >= cut_off; });
}

// The best tokens in order, the lower id first among equals.
static void find_top(const float* logits, int size, Candidates top) {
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
  scratch_.reserve(4 * machine.pool.size());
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
    Scratch scratch{scratch_[4 * thread], scratch_[4 * thread + 1],
                    reinterpret_cast<int32_t*>(scratch_[4 * thread + 2])};
    sample_row(logits[index], first_row + index, rows, out, scratch);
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
  const Candidates top = out.top_tokens.subspan(size_t(row) * width, top_n);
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

  const float* weights = scratch.weights;
  double total = kernels.exponentials(logits, best, sharpness, padded_size_, scratch.weights);
  const bool use_top_k = 0 < top_k && top_k < vocab_size_, use_top_p = 0 < top_p && top_p < 1;
  // Tokens below this weigh less than 1 - top_p together, so none of them is in the nucleus.
  const float negligible = use_top_p && !use_top_k ? 0.5 * (1 - top_p) * total / vocab_size_ : 0;
  Candidates tokens(scratch.candidates, vocab_size_);
  int32_t* spare = scratch.candidates + scratch_.stride;
  std::iota(tokens.begin(), tokens.end(), 0);
  tokens = filter(tokens, [&](int token) { return weights[token] > negligible; });
  if (use_top_k) {
    tokens = keep_best(tokens, logits, top_k, spare, [](int) { return 1; });
    total = total_weight(tokens, weights);
  }
  if (use_top_p) tokens = keep_best(tokens, weights, top_p * total, spare, [&](int token) { return weights[token]; });
  if (const float min_p = std::min(rows.min_p[row], 1.0f); min_p > 0) {
    tokens = filter(tokens, [&](int token) { return weights[token] >= min_p; });
  }

  double left = rows.draw[row] * total_weight(tokens, weights);
  for (int token : tokens) {
    if ((left -= weights[token]) < 0) return token;
  }
  return tokens.back();
}

}  // namespace tideloop
