#include "arrays/windows.h"

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace tokenize_pass {
namespace {

namespace ffi = xla::ffi;

enum class Action : std::int64_t { kRead, kWrite, kAdd };  // as in tokenize_pass/optimise/window_primitive.py

struct Box {
  ffi::Span<const std::int64_t> whole, part;
  const std::int32_t* start;
};

// Calls `visit` with the positions in the array and in the box of each run of cells, and with its length.
template <typename Visit>
void ForEachRun(const Box& box, std::size_t axis, std::int64_t in_whole, std::int64_t in_part, Visit visit) {
  in_whole = in_whole * box.whole[axis] + box.start[axis];
  in_part *= box.part[axis];
  const std::size_t last = box.whole.size() - 1;
  if (axis == last) return visit(in_whole, in_part, box.part[axis]);
  const std::int64_t row = box.whole[last], run = box.part[last], first = box.start[last];
  for (std::int64_t i = 0, count = box.part[axis]; i < count; ++i) {
    if (axis + 1 == last) {
      visit((in_whole + i) * row + first, (in_part + i) * run, run);
    } else {
      ForEachRun(box, axis + 1, in_whole + i, in_part + i, visit);
    }
  }
}

template <std::size_t kBytes>
void Copy(const Box& box, std::byte* array, std::byte* window, bool reads) {
  ForEachRun(box, 0, 0, 0, [=](std::int64_t in_whole, std::int64_t in_part, std::int64_t length) {
    std::byte *cell = array + in_whole * kBytes, *copy = window + in_part * kBytes;
    if (length == 1) {  // a column, where a call for each cell would take most of the time
      std::memcpy(reads ? copy : cell, reads ? cell : copy, kBytes);
    } else {
      std::memcpy(reads ? copy : cell, reads ? cell : copy, length * kBytes);
    }
  });
}

template <typename Real>
void Add(const Box& box, void* array, const void* patch) {
  ForEachRun(box, 0, 0, 0, [=](std::int64_t in_whole, std::int64_t in_part, std::int64_t length) {
    for (std::int64_t i = 0; i < length; ++i) {
      static_cast<Real*>(array)[in_whole + i] += static_cast<const Real*>(patch)[in_part + i];
    }
  });
}

ffi::Error OnWindow(std::int64_t action_word, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  const auto action = static_cast<Action>(action_word);
  const bool reads = action == Action::kRead;
  const ffi::AnyBuffer array = *results.get<ffi::AnyBuffer>(0).value();
  const ffi::AnyBuffer window =
      reads ? *results.get<ffi::AnyBuffer>(1).value() : operands.get<ffi::AnyBuffer>(2).value();
  const Box box{array.dimensions(), window.dimensions(), operands.get<ffi::Buffer<ffi::S32>>(1).value().typed_data()};
  auto* cells = static_cast<std::byte*>(array.untyped_data());
  auto* part = static_cast<std::byte*>(window.untyped_data());
  const bool is_wide = ffi::ByteWidth(array.element_type()) == 8;
  if (box.start[0] < 0) return ffi::Error::Success();
  if (action == Action::kAdd) {
    (is_wide ? Add<double> : Add<float>)(box, cells, part);
  } else {
    (is_wide ? Copy<8> : Copy<4>)(box, cells, part, reads);
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kOnWindow, OnWindow,
                       ffi::Ffi::Bind().Attr<std::int64_t>("action").RemainingArgs().RemainingRets());

}  // namespace

void* WindowHandler() { return reinterpret_cast<void*>(kOnWindow); }

}  // namespace tokenize_pass
