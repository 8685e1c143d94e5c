// What the bindings share. Each of their functions returns null, or the message of what was thrown.
#pragma once

#include <dlfcn.h>

#include <c10/util/Exception.h>
#include <torch/headeronly/version.h>

static_assert(TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 11, "check the declarations against the headers");

// More than any object takes whose header can't be included.
constexpr size_t ROOM = 1 << 16;

// libtorch_cuda is not linked, so its functions are found by name.
template <typename... Arguments>
void call_in_cuda(const char* symbol, Arguments... arguments) {
  auto function = reinterpret_cast<void (*)(Arguments...)>(dlsym(RTLD_DEFAULT, symbol));
  TORCH_CHECK(function, "libtorch's CUDA library is not loaded, or has no ", symbol);
  function(arguments...);
}

template <typename Call>
const char* guarded(Call call) noexcept {
  thread_local std::string message;
  try {
    call();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
    message = "an unknown exception";
  }
  return message.c_str();
}
