// The classes of models/architecture.py, which explains their fields.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "kernels.h"

namespace tideloop {

struct Rope {
  std::vector<float> frequencies;
  float scale;
  bool operator==(const Rope&) const = default;
};

struct LengthScaling {
  float rate;
  int period;
  bool operator==(const LengthScaling&) const = default;
};

enum class QkNorm { none, head, projection };

struct Attention {
  int window;
  std::optional<Rope> rope;
  QkNorm qk_norm;
  float scale, soft_cap;
  bool sinks;
  std::optional<LengthScaling> length_scaling;
  bool operator==(const Attention&) const = default;
};

// Gate and up take turns at half a panel.
inline int gate_up_size(int mlp_size) { return 2 * round_up(mlp_size, kPanel / 2); }

struct DenseMlp {
  int size;
  bool operator==(const DenseMlp&) const = default;
};

struct Experts {
  int size, count, per_token;
  bool normalized;
  int shared_size;

  // A shared expert follows the others, in the router too.
  int total() const { return count + (shared_size > 0); }
  int active() const { return per_token + (shared_size > 0); }
  bool operator==(const Experts&) const = default;
};

struct Layer {
  Attention attention;
  std::variant<DenseMlp, Experts> mlp;

  const Experts* experts() const { return std::get_if<Experts>(&mlp); }
  int num_mlps() const { return experts() ? experts()->total() : 1; }
  int mlp_size(int index) const {
    if (!experts()) return std::get<DenseMlp>(mlp).size;
    return index < experts()->count ? experts()->size : experts()->shared_size;
  }
  bool operator==(const Layer&) const = default;
};

struct Architecture {
  int vocab_size, hidden_size, num_heads, num_kv_heads, head_size;
  float norm_epsilon;
  bool tied_head;
  std::vector<Layer> layers;
  Activation activation;
  bool pre_norm, post_norm;
  float embedding_scale, residual_scale, logit_soft_cap;

  int num_layers() const { return layers.size(); }
  int query_size() const { return num_heads * head_size; }
  int key_size() const { return num_kv_heads * head_size; }
  int qkv_size() const { return query_size() + 2 * key_size(); }
  bool operator==(const Architecture&) const = default;
};

struct CacheLayout {
  std::vector<int> windows;
  int layers_per_block;
  std::vector<int> groups, slots;
};

}  // namespace tideloop
