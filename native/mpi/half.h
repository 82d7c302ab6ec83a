// The two 16-bit floats, as conversions to and from float that round to nearest even.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

namespace tokenize_pass {

template <typename To, typename From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Drops the low `shift` bits.
inline std::uint32_t RoundToEven(std::uint32_t bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

struct BFloat16 {
  explicit BFloat16(float value) : bits(std::isnan(value) ? 0x7fc0 : RoundToEven(BitCast<std::uint32_t>(value), 16)) {}
  explicit operator float() const { return BitCast<float>(std::uint32_t{bits} << 16); }

  std::uint16_t bits;
};

// XLA's threads flush subnormal floats to zero, so no step here goes through one.
struct Float16 {
  explicit Float16(float value) {
    const std::uint32_t sign = BitCast<std::uint32_t>(value) >> 16 & 0x8000;
    const float size = std::fabs(value);
    if (std::isnan(value)) {
      bits = 0x7e00;
    } else if (size >= 0x1p16f) {
      bits = sign | kInfinity;
    } else if (size < 0x1p-14f) {
      // The last place of a float near 0.5 is worth 2^-24, as is that of a subnormal here.
      bits = sign | (BitCast<std::uint32_t>(size + 0.5f) - BitCast<std::uint32_t>(0.5f));
    } else {
      bits = sign | RoundToEven(BitCast<std::uint32_t>(size) - kBiasGap, 13);
    }
  }

  explicit operator float() const {
    const std::uint32_t size = bits & 0x7fff;
    float value = BitCast<float>((size << 13) + kBiasGap);
    if (size < 0x400) value = static_cast<float>(size) * 0x1p-24f;
    if (size >= kInfinity) value = size == kInfinity ? INFINITY : NAN;
    return bits & 0x8000 ? -value : value;
  }

  static constexpr std::uint32_t kInfinity = 0x7c00;
  static constexpr std::uint32_t kBiasGap = (127 - 15) << 23;
  std::uint16_t bits;
};

}  // namespace tokenize_pass
