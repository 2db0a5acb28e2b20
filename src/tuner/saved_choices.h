// Choices in the cache. Each is saved twice: under its key and the revision of the runtime that
// made it, so that releases that share a cache do not undo each other's work, and under its bare
// key, where the next release finds it.
#pragma once

#include <optional>
#include <string>

#include "tuner/choice.h"

namespace ci8 {

struct SavedChoice {
  enum class State {
    kFinal,     // to be used as it is
    kPinned,    // the same, though another runtime made it: it was imported, or cannot be replaced
    kRetryDue,  // this runtime made it, and a passing rejection has run out
    kOutdated,  // another runtime made it, so there may be candidates that it has not met
  };

  Choice choice;
  State state;
};

std::optional<SavedChoice> RecallChoice(const DiskCache& cache, const std::string& key);

void SaveChoice(const DiskCache& cache, const std::string& key, const Choice& choice);

// Records that this runtime leaves a contest out. The next one will hold it.
void SaveAsSkipped(const DiskCache& cache, const std::string& key);

}  // namespace ci8
