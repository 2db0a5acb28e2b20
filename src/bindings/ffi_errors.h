#pragma once

#include <tvm/ffi/error.h>

#include "support/error.h"

namespace ci8 {

// Turns our errors into the Python exceptions that they stand for.
template <class Body>
auto Translated(Body body) {
  try {
    return body();
  } catch (const UsageError& error) {
    throw tvm::ffi::Error("ValueError", error.what(), "");
  } catch (const OutOfMemory& error) {
    throw tvm::ffi::Error("MemoryError", error.what(), "");
  }
}

}  // namespace ci8
