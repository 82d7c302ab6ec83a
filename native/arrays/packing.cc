#include "arrays/packing.h"

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace tokenize_pass {
namespace {

namespace ffi = xla::ffi;

ffi::Error OnPack(std::int64_t rows, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  const bool splits = operands.size() == 1;
  const auto buffer = [&](bool is_result, std::size_t index) {
    return is_result ? *results.get<ffi::AnyBuffer>(index).value() : operands.get<ffi::AnyBuffer>(index).value();
  };
  const ffi::AnyBuffer whole = buffer(!splits, 0);
  auto* place = static_cast<std::byte*>(whole.untyped_data());
  const std::size_t stride = whole.size_bytes() / rows;
  for (std::size_t index = 0; index < (splits ? results.size() : operands.size()); ++index) {
    const ffi::AnyBuffer part = buffer(splits, index);
    const std::size_t run = part.size_bytes() / rows;
    for (std::int64_t row = 0; run && row < rows; ++row) {
      std::byte *in_whole = place + row * stride, *in_part = static_cast<std::byte*>(part.untyped_data()) + row * run;
      std::memcpy(splits ? in_part : in_whole, splits ? in_whole : in_part, run);
    }
    place += run;
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kOnPack, OnPack, ffi::Ffi::Bind().Attr<std::int64_t>("rows").RemainingArgs().RemainingRets());

}  // namespace

void* PackHandler() { return reinterpret_cast<void*>(kOnPack); }

}  // namespace tokenize_pass
