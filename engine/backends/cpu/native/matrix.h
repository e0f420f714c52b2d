// A weight matrix, packed once into panels (see layout.h).
#pragma once

#include <vector>

#include "machine.h"
#include "memory.h"

namespace tideloop {

// A linear layer as the checkpoint stores it: [outputs][inputs].
struct Linear {
  Format format;
  int outputs;
  int inputs;
  const void* data;
  const float* bias;  // or null
};

class Matrix {
 public:
  static size_t bytes(Format format, int outputs, int inputs) {
    return ceil_div(outputs, kPanel) * panel_bytes(format, inputs);
  }

  Matrix() = default;
  // `memory` is zeroed, and outlives the matrix.
  Matrix(Format format, int outputs, int inputs, char* memory)
      : format_(format), outputs_(outputs), inputs_(inputs), data_(memory) {}

  // Puts the source's outputs at `first_column` onwards. With `interleave` they take every other 16.
  void pack(Machine& machine, const Linear& source, int first_column = 0, bool interleave = false);

  // One output's weights: an embedding.
  void read_column(int column, float* out) const;

  bool takes_bfloat16(const Kernels& kernels) const { return format_ == Format::bfloat16 && kernels.encodes_bfloat16; }
  // Rewrites inputs in place, as `multiply` takes them.
  void encode(const Kernels& kernels, float* row) const;
  void encode(Machine& machine, const Rows& in, int rows) const;

  void multiply(Machine& machine, const Rows& in, int rows, Epilogue epilogue, const Rows& out) const;

 private:
  bool is_encoded(const Kernels& kernels) const { return format_ == Format::int8 || takes_bfloat16(kernels); }
  void write_column(int column, const float* values);
  char* element(int column, int input) const;
  float* scale(int column, int input) const;

  Format format_ = Format::float32;
  int outputs_ = 0;
  int inputs_ = 0;
  char* data_ = nullptr;
  std::vector<float> bias_;
};

}  // namespace tideloop
