// What the bindings share. Each of their functions returns null, or the message of what was thrown.
#pragma once

#include <c10/util/Exception.h>

template <typename Call>
const char* guarded(Call call) noexcept {
  // It must outlive the call, until Rust has copied it.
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
