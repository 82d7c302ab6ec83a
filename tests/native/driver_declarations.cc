// Compiles only if our declarations of the CUDA driver agree with the toolkit's.
#include "cuda/cuda_driver.h"
// Second, because it turns the functions' names into macros.
#include <cuda.h>

#include <string_view>
#include <type_traits>

using namespace tokenize_pass::cuda;

// We spell CUresult as int.
template <typename T>
using Plain = std::conditional_t<std::is_same_v<T, CUresult>, int, T>;
template <typename... Args>
Function<Plain<Args>...> Declared(CUresult (*)(Args...));

#define TEXT(expanded) #expanded
#define CHECK(name, suffix, ...)                                                  \
  static_assert(std::is_same_v<decltype(Declared(name)), Function<__VA_ARGS__>>); \
  static_assert(std::string_view(TEXT(name)) == #name #suffix);
TOKENIZE_PASS_CUDA_FUNCTIONS(CHECK)

static_assert(sizeof(CUresult) == sizeof(int) && CUDA_SUCCESS == 0);
static_assert(kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kPortableHostMemory == CU_MEMHOSTALLOC_PORTABLE);
static_assert(kEventWithoutTiming == CU_EVENT_DISABLE_TIMING);
