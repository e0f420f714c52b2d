// LoRA adapters that requests choose. A matrix's result gains `up * (down * input)` on an adapter's rows.
//
// The second product goes on from the matrix's own sums, in a fixed order, so no row depends on another.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "architecture.h"
#include "matrix.h"

namespace tideloop {

enum class Role { qkv, output, gate_up, down };

class Lora {
 public:
  // As Factors in models/lora.py.
  struct Source {
    int layer;
    Role role;
    Linear down;
    Parts ups;
  };
  struct Factors {
    std::vector<Strip> down, up;  // none if that matrix is not adapted
  };

  // The sources are float32. The format is that or float16.
  Lora(Machine& machine, Architecture shape, Format format, const std::vector<Source>& sources);

  const Factors& factors(int layer, Role role) const { return layers_[layer][int(role)]; }

  const Architecture shape;
  const Format format;
  int largest_rank = 0;

 private:
  Pages pages_;
  std::vector<std::array<Factors, 4>> layers_;
};

// The adapters of one step, each with a run of its rows.
class LoraRows {
 public:
  explicit LoraRows(Machine& machine) : machine_(machine) {}

  bool empty() const { return runs_.empty(); }
  void clear() { runs_.clear(); }
  void add(const Lora* lora, int row);  // in the order of the rows

  // Multiplies rows that are not encoded by each `down`. The result holds until the next call.
  const LoraProduct* reduce(int layer, Role role, const Rows& in);

 private:
  struct Run {
    const Lora* lora;
    int first_row, rows;
  };
  struct Reduction {
    const Strip* strip;
    int first_row, rows, column;
  };

  Machine& machine_;
  std::vector<Run> runs_;
  std::vector<Reduction> reductions_;
  std::vector<LoraRun> ups_;
  std::optional<Rows> reduced_;
  LoraProduct product_{};
};

}  // namespace tideloop
