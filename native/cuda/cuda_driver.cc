#include "cuda/cuda_driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace tokenize_pass::cuda {
namespace {

template <typename... Args>
void Bind(void* library, Function<Args...>& function) {
  function.Try = reinterpret_cast<int (*)(Args...)>(dlsym(library, function.name));
  if (!function.Try) throw std::runtime_error(std::string("the CUDA driver has no ") + function.name);
}

Driver Load() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error(std::string("the CUDA driver cannot be loaded: ") + dlerror());
  Driver driver;
#define TOKENIZE_PASS_BIND(name, ...) Bind(library, driver.name);
  TOKENIZE_PASS_CUDA_FUNCTIONS(TOKENIZE_PASS_BIND)
#undef TOKENIZE_PASS_BIND
  return driver;
}

}  // namespace

const Driver& GetDriver() {
  static const Driver driver = Load();
  return driver;
}

void Throw(const char* function, int code) {
  const char* text = nullptr;
  GetDriver().cuGetErrorString.Try(code, &text);
  throw std::runtime_error(std::string(function) + " says: " + (text ? text : "error " + std::to_string(code)));
}

}  // namespace tokenize_pass::cuda
