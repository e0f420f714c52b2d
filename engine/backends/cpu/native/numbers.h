// Scalar conversions between float and the 16-bit formats. All round to nearest even.
#pragma once

#include "layout.h"

namespace tideloop {

LOCAL uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
LOCAL float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

LOCAL float from_bfloat16(uint16_t value) { return float_of(uint32_t(value) << 16); }

LOCAL uint16_t to_bfloat16(float value) {
  uint32_t bits = bits_of(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

LOCAL float from_float16(uint16_t value) {
  // Scaling by 2^112 moves the exponent to float's bias, and normalizes subnormals on the way.
  uint32_t magnitude = bits_of(float_of(uint32_t(value & 0x7fff) << 13) * 0x1p112f);
  uint32_t not_finite = (value & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return float_of(magnitude | not_finite | uint32_t(value & 0x8000) << 16);
}

LOCAL uint16_t to_float16(float value) {
  uint32_t sign = bits_of(value) >> 16 & 0x8000, bits = bits_of(value) & 0x7fffffff;
  if (bits >= bits_of(65536.0f)) return sign | (value != value ? 0x7e00 : 0x7c00);
  // Floats next to 0.5 are 2^-24 apart, as float16's subnormals are, so this addition rounds for us.
  if (bits < bits_of(0x1p-14f)) return sign | (bits_of(float_of(bits) + 0.5f) - bits_of(0.5f));
  return sign | (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
}

}  // namespace tideloop
