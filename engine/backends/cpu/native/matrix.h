// A weight matrix, packed once into panels (see layout.h).
#pragma once

#include <span>
#include <vector>

#include "machine.h"
#include "memory.h"

namespace tideloop {

// A linear layer as the checkpoint stores it: [outputs][inputs], of floats or of levels that take a byte each.
struct Linear {
  Storage storage;
  int outputs;
  int inputs;
  const void* data;
  const float* bias;              // or null
  const float* scales = nullptr;  // for levels: [outputs][groups]
  const float* offsets = nullptr;
  const int32_t* order = nullptr;  // the input that each level belongs to, if they are not in order
};

using Parts = std::vector<Linear>;  // which share an input, and become one matrix

// Where a column of that matrix comes from.
struct Column {
  const Linear* part;  // null for padding
  int row;
};

// The parts' outputs follow each other, or with `interleave` take turns at a strip each. Pads to whole panels.
std::vector<Column> place_columns(const Parts& parts, int outputs, int inputs, bool interleave);

class Matrix {
 public:
  static size_t bytes(Storage storage, int outputs, int inputs) {
    return ceil_div(outputs, kPanel) * panel_bytes(storage, inputs);
  }
  // Levels are kept as they are. Floats take `format`.
  static Storage storage_for(const Parts& parts, Format format) {
    return !parts.empty() && parts[0].scales ? parts[0].storage : Storage{format};
  }

  Matrix() = default;
  // `memory` is zeroed, and outlives the matrix.
  Matrix(Storage storage, int outputs, int inputs, char* memory)
      : storage_(storage), outputs_(outputs), inputs_(inputs), data_(memory) {}

  // See place_columns.
  void pack(Machine& machine, const Parts& parts, bool interleave = false);
  // From a matrix of the same shape in another format.
  void pack(Machine& machine, const Matrix& source);

  // One output's weights: an embedding.
  void read_column(const Kernels& kernels, int column, float* out) const;

  bool takes_bfloat16(const Kernels& kernels) const {
    return storage_.format == Format::bfloat16 && kernels.encodes_bfloat16;
  }
  bool encodes_like(const Matrix& other) const { return storage_ == other.storage_ && order_ == other.order_; }
  // Rewrites inputs in place, as `multiply` takes them.
  void encode(const Kernels& kernels, float* row) const;
  void encode(Machine& machine, const Rows& in, int rows) const;

  // Each thread ends by fetching the start of its share of `next`.
  void multiply(Machine& machine, const Rows& in, int rows, Epilogue epilogue, const Rows& out, const Matrix& next,
                const Activation& activation = {}, const LoraProduct* lora = nullptr) const;

  // Several matrices, each times its own rows, in one run of the threads.
  struct Group {
    const Matrix* matrix;
    int first_row, rows;
  };
  static void multiply(Machine& machine, std::span<const Group> groups, const Rows& in, Epilogue epilogue,
                       const Rows& out, const Matrix& next, const Activation& activation = {});

 private:
  // A product's tasks: each block of rows has `per_block` of them.
  struct Tasks {
    int first_row, rows, block_rows, spacing, per_block;
    int count() const { return ceil_div(rows, block_rows) * per_block; }
  };

  Tasks divide(const Kernels& kernels, int first_row, int rows, int threads) const;
  PanelJob job(const Tasks& tasks, int task, const Rows& in, Epilogue epilogue, const Activation& activation,
               const Rows& out) const;
  bool is_encoded(const Kernels& kernels) const { return storage_.format > Format::float8 || takes_bfloat16(kernels); }
  char* at(int panel, int input) const {
    return data_ + panel * panel_bytes(storage_, inputs_) + panel_bytes(storage_, input);
  }
  template <class Read>
  void fill(Machine& machine, const Read& read);
  void copy_levels(const Linear& part, int row, int column);

  Storage storage_{Format::float32};
  int outputs_ = 0;
  int inputs_ = 0;
  char* data_ = nullptr;
  std::vector<float> bias_;
  std::vector<int32_t> order_;  // see Linear
};

}  // namespace tideloop
