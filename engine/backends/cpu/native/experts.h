// A layer of experts. A step's rows are sorted by expert, so each expert in use is read once, and no other is.
//
// A row's results are summed in the order of the router's choice, so they do not depend on the other rows.
#pragma once

#include "weights.h"

namespace tideloop {

class Mixture {
 public:
  Mixture(Machine& machine, const Architecture& shape);

  // Overwrites `in`, whose rows are not encoded.
  void run(const Experts& experts, const LayerWeights& weights, const Rows& in, int rows, const Rows& out,
           const Matrix& next);

 private:
  struct Choice {
    int expert;
    float weight;
    int row;  // among the sorted rows
  };

  void choose(const Experts& experts, const float* logits, Choice* choices) const;
  void sort_by_expert(const LayerWeights& weights);

  Machine& machine_;
  const Activation activation_;
  Rows logits_, sorted_, gated_;
  std::vector<Choice> choices_;  // as many for each row
  std::vector<Matrix::Group> gate_ups_, downs_;
};

int widest_mlp(const Architecture& shape);

}  // namespace tideloop
