// Compiled once for each instruction set. Use no standard templates here: see LOCAL in layout.h.
#include "attention.h"
#include "encoder.h"
#include "matmul.h"
#include "packing.h"
#include "rowwise.h"

namespace tideloop {

const Kernels KERNELS_NAME = {
    kTileRows, kHasBfloat16Dot, pack,       unpack,      read_column, encode,         multiply_panel, add_strip,
    rms_norm,  add_scaled,      rotate,     write_cache, attend,      merge_segments, attend_to_all,  layer_norm,
    gelu,      soft_cap,        all_finite, maximum,     amount_from, exponentials,
};

}  // namespace tideloop
