#pragma once

#include <optional>

#include "support/shared_library.h"

namespace ci8 {

// Loads a library once more, with variables and locks of its own. Its code shares the original's
// pages. Gives nothing where the system does not allow that.
std::optional<SharedLibrary> LoadAnotherCopy(const std::string& path);

}  // namespace ci8
