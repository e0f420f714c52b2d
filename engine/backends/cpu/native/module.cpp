// The Python binding. It takes NumPy arrays and knows nothing of torch, so a torch upgrade needs no rebuild.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "decoder.h"
#include "encoder.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tideloop;

template <class T, class... Traits>
using Array = nb::ndarray<T, nb::c_contig, nb::device::cpu, Traits...>;
using FloatMatrix = Array<float, nb::ndim<2>>;
using ByteMatrix = Array<const uint8_t, nb::ndim<2>>;  // NumPy lacks most of our formats

using Floats = Array<const float>;
using OptionalFloats = std::optional<Floats>;

static void make_linear(Linear* linear, Format format, ByteMatrix weight, OptionalFloats bias) {
  const size_t outputs = weight.shape(0), inputs = weight.shape(1) * 8 / weight_bits(format);
  if (!is_float(format) || !outputs || !inputs || (bias && bias->size() != outputs))
    throw nb::value_error("not a linear layer");
  new (linear) Linear{{format}, int(outputs), int(inputs), weight.data(), bias ? bias->data() : nullptr};
}

static void make_grouped(Linear* linear, Format format, ByteMatrix levels, OptionalFloats bias, int group,
                         Floats scales, OptionalFloats offsets, std::optional<Array<const int32_t>> order) {
  const size_t outputs = levels.shape(0), inputs = levels.shape(1);
  auto fits = [](const auto& array, size_t size) { return !array || array->size() == size; };
  auto data = [](const auto& array) { return array ? array->data() : nullptr; };
  const bool has_kernel =
      (takes_int16(format) || (format == Format::float8 && !offsets)) && group >= 16 && kGroup % group == 0;
  if (!has_kernel || !outputs || !inputs || scales.size() != outputs * ceil_div(inputs, group) ||
      !fits(bias, outputs) || !fits(offsets, scales.size()) || !fits(order, inputs) ||
      (order && std::any_of(order->data(), order->data() + inputs, [&](size_t each) { return each >= inputs; }))) {
    throw nb::value_error("not a linear layer");
  }
  new (linear) Linear{{format, group, bool(offsets)},
                      int(outputs),
                      int(inputs),
                      levels.data(),
                      data(bias),
                      scales.data(),
                      data(offsets),
                      data(order)};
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

static void step(Decoder& decoder, const Weights& weights, nb::handle batch, nb::handle rows, nb::handle out,
                 const std::vector<const Lora*>& adapters) {
  auto field = [&](const char* name) { return Field{batch, name}; };
  const Batch flat{field("tokens"), field("positions"),    field("token_starts"),
                   field("blocks"), field("block_starts"), field("logit_rows"),
                   adapters};
  const SamplingRows sampling = sampling_rows(rows);
  const Sampled results = sampled(out);
  nb::gil_scoped_release released;
  decoder.step(weights, flat, sampling, results);
}

static Rows rows_of(const FloatMatrix& matrix) {
  Rows rows(matrix.shape(1));
  rows.reserve(matrix.shape(0));
  for (size_t row = 0; row < matrix.shape(0); ++row) std::copy_n(&matrix(row, 0), rows.width, rows[row]);
  return rows;
}

// The next two run one part by itself, for the check at load time and for tests.
static void multiply(Machine& machine, Format format, const Linear& source, FloatMatrix in, FloatMatrix out) {
  const size_t count = in.shape(0);
  if (!count || out.shape(0) != count || int(in.shape(1)) != source.inputs || int(out.shape(1)) != source.outputs) {
    throw nb::value_error("the shapes do not fit");
  }
  const Storage storage = Matrix::storage_for({source}, format);
  const Pages pages(Matrix::bytes(storage, source.outputs, source.inputs));
  Matrix matrix(storage, source.outputs, source.inputs, pages.data());
  matrix.pack(machine, Parts{source});
  const Rows inputs = rows_of(in), results = rows_of(out);
  matrix.encode(machine, inputs, count);
  matrix.multiply(machine, inputs, count, Epilogue::store, results, matrix);
  for (size_t row = 0; row < count; ++row) std::copy_n(results[row], results.width, &out(row, 0));
}

static void sample(Machine& machine, FloatMatrix logits, nb::handle rows, nb::handle out) {
  const SamplingRows sampling = sampling_rows(rows);
  if (logits.shape(0) != sampling.target.size() || !logits.shape(1)) throw nb::value_error("the shapes do not fit");
  Sampler sampler(machine, logits.shape(1));
  sampler.check(sampling, sampled(out));
  sampler.sample(rows_of(logits), 0, logits.shape(0), sampling, sampled(out));
}

static void bind_description(nb::module_& module) {
  using Integers = std::vector<int>;
  nb::enum_<QkNorm>(module, "QkNorm")
      .value("NONE", QkNorm::none)
      .value("HEAD", QkNorm::head)
      .value("PROJECTION", QkNorm::projection);
  nb::class_<Rope>(module, "Rope").def(nb::init<Vector, float>(), "frequencies"_a, "scale"_a);
  nb::class_<LengthScaling>(module, "LengthScaling").def(nb::init<float, int>(), "rate"_a, "period"_a);
  nb::class_<Attention>(module, "Attention")
      .def(nb::init<int, std::optional<Rope>, QkNorm, float, float, bool, std::optional<LengthScaling>>(), "window"_a,
           "rope"_a.none(), "qk_norm"_a, "scale"_a, "soft_cap"_a, "sinks"_a, "length_scaling"_a.none());
  nb::class_<Activation>(module, "Activation")
      .def(nb::init<float, float, float, float>(), "slope"_a, "cubic"_a, "limit"_a, "up_offset"_a);
  nb::class_<DenseMlp>(module, "DenseMlp").def(nb::init<int>(), "size"_a);
  nb::class_<Experts>(module, "Experts")
      .def(nb::init<int, int, int, bool, int>(), "size"_a, "count"_a, "per_token"_a, "normalized"_a, "shared_size"_a);
  nb::class_<Layer>(module, "Layer")
      .def(nb::init<Attention, std::variant<DenseMlp, Experts>>(), "attention"_a, "mlp"_a);
  nb::class_<Architecture>(module, "Architecture")
      .def(nb::init<int, int, int, int, int, float, bool, std::vector<Layer>, Activation, bool, bool, float, float,
                    float>(),
           "vocab_size"_a, "hidden_size"_a, "num_heads"_a, "num_kv_heads"_a, "head_size"_a, "norm_epsilon"_a,
           "tied_head"_a, "layers"_a, "activation"_a, "pre_norm"_a, "post_norm"_a, "embedding_scale"_a,
           "residual_scale"_a, "logit_soft_cap"_a);
  nb::class_<CacheLayout>(module, "CacheLayout")
      .def(nb::init<Integers, int, Integers, Integers>(), "windows"_a, "layers_per_block"_a, "groups"_a, "slots"_a);
}

static void bind_encoder(nb::module_& module) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  auto run = [](Encoder& encoder, FloatMatrix& states, Array<const int32_t>& starts) {
    encoder.run({states.data(), states.size()}, {starts.data(), starts.size()});
  };
  nb::class_<LayerNorm>(module, "LayerNorm").def(nb::init<Vector, Vector>(), "weight"_a, "bias"_a);
  nb::class_<Encoder>(module, "Encoder")
      .def(nb::init<Machine&, Format, int, int, int, float, LayerNorm, Vector>(), nb::keep_alive<1, 2>())
      .def("add_layer", &Encoder::add_layer, "qkv"_a, "output"_a, "attention_norm"_a, "up"_a, "down"_a, "mlp_norm"_a,
           Released())
      .def("run", run, "states"_a.noconvert(), "starts"_a.noconvert(), Released());
}

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // an engine may live until the process ends
  using Released = nb::call_guard<nb::gil_scoped_release>;

  nb::enum_<Format>(module, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("float8", Format::float8)
      .value("float4", Format::float4)
      .value("w4a16", Format::w4a16)
      .value("int8", Format::int8)
      .value("w8a8", Format::w8a8)
      .value("int4", Format::int4)
      .value("int5", Format::int5);
  nb::class_<Formats>(module, "Formats")
      .def(nb::init<Format, Format, Format, Format, Format>(), "head"_a, "qkv"_a, "output"_a, "gate_up"_a, "down"_a);
  nb::class_<Machine>(module, "Machine").def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a);
  bind_description(module);
  // It points into its arrays, so they are kept alive and never converted.
  nb::class_<Linear>(module, "Linear")
      .def("__init__", make_linear, "format"_a, "weight"_a.noconvert(), "bias"_a.noconvert().none(),
           nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("__init__", make_grouped, "format"_a, "levels"_a.noconvert(), "bias"_a.noconvert().none(), "group"_a,
           "scales"_a.noconvert(), "offsets"_a.noconvert().none(), "order"_a.noconvert().none(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>(), nb::keep_alive<1, 6>(), nb::keep_alive<1, 7>(), nb::keep_alive<1, 8>());
  nb::class_<LayerVectors>(module, "LayerVectors")
      .def(nb::init<Vector, Vector, Vector, Vector, Vector, Vector, Vector>(), "attention_norm"_a = Vector(),
           "attention_post_norm"_a = Vector(), "mlp_norm"_a = Vector(), "mlp_post_norm"_a = Vector(),
           "query_norm"_a = Vector(), "key_norm"_a = Vector(), "sinks"_a = Vector());
  nb::class_<Weights>(module, "Weights")
      .def(nb::init<Machine&, Architecture, Formats>(), nb::keep_alive<1, 2>())
      .def("add_layer", &Weights::add_layer, "vectors"_a, "qkv"_a, "output"_a, "router"_a = nb::list(), Released())
      .def("add_mlp", &Weights::add_mlp, "gate_up"_a, "down"_a, Released())
      .def("add_embedding", &Weights::add_embedding, Released())
      .def("add_head", &Weights::add_head, Released())
      .def("copy_part", &Weights::copy_part, nb::keep_alive<1, 2>(), Released())
      .def("bytes", nb::overload_cast<>(&Weights::bytes, nb::const_))
      .def("is_complete", &Weights::is_complete);
  nb::enum_<Role>(module, "Role")
      .value("qkv", Role::qkv)
      .value("output", Role::output)
      .value("gate_up", Role::gate_up)
      .value("down", Role::down);
  nb::class_<Lora::Source>(module, "LoraSource")
      .def(nb::init<int, Role, Linear, Parts>(), nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>());
  nb::class_<Lora>(module, "Lora")
      .def(nb::init<Machine&, Architecture, Format, const std::vector<Lora::Source>&>(), Released());
  nb::class_<Decoder>(module, "Decoder")
      .def(nb::init<Machine&, const Weights&, CacheLayout, Format, int>(), nb::keep_alive<1, 2>())
      .def("step", step, "weights"_a, "batch"_a, "rows"_a, "out"_a, "adapters"_a.none() = nb::list());
  bind_encoder(module);
  module.def("weight_bytes", nb::overload_cast<const Architecture&, Formats>(&Weights::bytes));
  module.def("block_bytes", Decoder::block_bytes);
  module.def("instruction_sets", instruction_sets);
  module.def("multiplies_bfloat16", [](const std::string& name) { return kernels_for(name).encodes_bfloat16; });
  module.def("multiply", multiply);
  module.def("sample", sample);
}
