// The Python binding. It takes NumPy arrays and knows nothing of torch, so a torch upgrade needs no rebuild.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "decoder.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tideloop;

template <class T, class... Traits>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu, Traits...>;
using FloatMatrix = Array<float, nb::ndim<2>>;
// Weights and a bias. NumPy has no bfloat16, so that comes as int16.
using Linear = std::pair<Array<nb::ro, nb::ndim<2>>, std::optional<Array<const float, nb::ndim<1>>>>;

static Source source_of(const Linear& linear) {
  const auto& [weight, bias] = linear;
  const bool is_float = weight.dtype().code == uint8_t(nb::dlpack::dtype_code::Float);
  const bool known = weight.dtype() == nb::dtype<int16_t>() || (is_float && weight.itemsize() <= 4);
  if (!known || weight.size() == 0 || (bias && bias->size() != weight.shape(0)))
    throw nb::value_error("not a linear layer");
  const Format format = !is_float ? Format::bfloat16 : weight.itemsize() == 2 ? Format::float16 : Format::float32;
  return {format, int(weight.shape(0)), int(weight.shape(1)), weight.data(), bias ? bias->data() : nullptr};
}

// An array that its owner keeps alive throughout the call. Never a converted copy, which nobody would.
struct Field {
  nb::handle owner;
  const char* name;

  template <class T>
  operator std::span<T>() const {
    auto array = nb::cast<Array<T>>(owner.attr(name), false);
    return {array.data(), array.size()};
  }
};

static SamplingRows sampling_rows(nb::handle rows) {
  auto field = [&](const char* name) { return Field{rows, name}; };
  return {field("target"),      field("temperature"), field("top_k"),          field("top_p"),
          field("min_p"),       field("draw"),        field("wants_log_prob"), field("top_n"),
          field("edit_starts"), field("edit_tokens"), field("edit_scales"),    field("edit_biases"),
          field("masked_rows"), field("masks"),       field("exported_rows")};
}

static Sampled sampled(nb::handle out) {
  auto field = [&](const char* name) { return Field{out, name}; };
  return {field("tokens"), field("log_probs"), field("top_tokens"), field("top_log_probs"), field("logits")};
}

static void step(Decoder& decoder, nb::handle batch, nb::handle rows, nb::handle out) {
  auto field = [&](const char* name) { return Field{batch, name}; };
  const Batch flat{field("tokens"), field("positions"),    field("token_starts"),
                   field("blocks"), field("block_starts"), field("logit_rows")};
  const SamplingRows sampling = sampling_rows(rows);
  const Sampled results = sampled(out);
  nb::gil_scoped_release released;
  decoder.step(flat, sampling, results);
}

static Rows rows_of(const FloatMatrix& matrix) {
  Rows rows(matrix.shape(1));
  rows.reserve(matrix.shape(0));
  for (size_t row = 0; row < matrix.shape(0); ++row) std::copy_n(&matrix(row, 0), rows.width, rows[row]);
  return rows;
}

// The next two run one part by itself, for the check at load time and for tests.
static void multiply(Machine& machine, Format format, const Linear& linear, FloatMatrix in, FloatMatrix out) {
  const Source source = source_of(linear);
  const size_t count = in.shape(0);
  if (!count || out.shape(0) != count || int(in.shape(1)) != source.inputs || int(out.shape(1)) != source.outputs) {
    throw nb::value_error("the shapes do not fit");
  }
  const Pages pages(Matrix::bytes(format, source.outputs, source.inputs));
  Matrix matrix(format, source.outputs, source.inputs, pages.data());
  matrix.pack(machine, source);
  const Rows inputs = rows_of(in), results = rows_of(out);
  matrix.encode(machine, inputs, count);
  matrix.multiply(machine, inputs, count, Epilogue::store, results);
  for (size_t row = 0; row < count; ++row) std::copy_n(results[row], results.width, &out(row, 0));
}

static void sample(Machine& machine, FloatMatrix logits, nb::handle rows, nb::handle out) {
  const SamplingRows sampling = sampling_rows(rows);
  if (logits.shape(0) != sampling.target.size() || !logits.shape(1)) throw nb::value_error("the shapes do not fit");
  Sampler sampler(machine, logits.shape(1));
  sampler.check(sampling, sampled(out));
  sampler.sample(rows_of(logits), 0, logits.shape(0), sampling, sampled(out));
}

static void add_layer(Weights& weights, int window, bool rotated, std::vector<float> attention_norm,
                      std::vector<float> mlp_norm, std::vector<float> query_norm, std::vector<float> key_norm,
                      const Linear& query, const Linear& key, const Linear& value, const Linear& output,
                      const Linear& gate, const Linear& up, const Linear& down) {
  weights.add_layer({window, rotated, attention_norm, mlp_norm, query_norm, key_norm}, source_of(query), source_of(key),
                    source_of(value), source_of(output), source_of(gate), source_of(up), source_of(down));
}

static void finish(Weights& weights, const Linear& embedding, const std::optional<Linear>& head,
                   std::vector<float> norm) {
  const Source head_source = source_of(head ? *head : embedding);
  weights.finish(source_of(embedding), head ? &head_source : nullptr, norm);
}

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // an engine may live until the process ends
  using Released = nb::call_guard<nb::gil_scoped_release>;

  nb::enum_<Format>(module, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("int8", Format::int8);
  nb::class_<Machine>(module, "Machine").def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a);
  nb::class_<Shape>(module, "Shape")
      .def(nb::init<int, int, int, int, int, int, int, float, std::vector<float>, float>(), "vocab_size"_a,
           "hidden_size"_a, "mlp_size"_a, "num_layers"_a, "num_heads"_a, "num_kv_heads"_a, "head_size"_a,
           "norm_epsilon"_a, "rope_frequencies"_a, "rope_scale"_a);
  nb::class_<Weights>(module, "Weights")
      .def(nb::init<Machine&, Shape, Format>(), nb::keep_alive<1, 2>())
      .def("add_layer", add_layer, "window"_a, "rotated"_a, "attention_norm"_a, "mlp_norm"_a, "query_norm"_a,
           "key_norm"_a, "query"_a, "key"_a, "value"_a, "output"_a, "gate"_a, "up"_a, "down"_a, Released())
      .def("finish", finish, "embedding"_a, "head"_a.none(), "final_norm"_a, Released());
  nb::class_<Decoder>(module, "Decoder")
      .def(nb::init<Machine&, const Weights&, Format, int>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("step", step);
  module.def("block_bytes", Decoder::block_bytes);
  module.def("instruction_sets", instruction_sets);
  module.def("multiplies_bfloat16", [](const std::string& name) { return kernels_for(name).encodes_bfloat16; });
  module.def("multiply", multiply);
  module.def("sample", sample);
}
