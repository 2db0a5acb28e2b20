#pragma once

#include <functional>
#include <string>
#include <vector>

namespace ci8 {

// How a loaded program runs. Each field has an environment variable; see docs/options.md.
struct Settings {
  enum class Tuning { kBackground, kWait, kOff };

  std::string executor;              // "cuda", "reference", or empty for the program's own
  std::vector<std::string> tactics;  // empty for all
  std::string cache_folder;          // empty for none
  bool tf32 = false;                 // cuDNN may round the inputs of float32 convolutions
  int feature_level = 0;             // tests use it to run an older GPU's code; 0 for the real one
  Tuning tuning = Tuning::kBackground;
  std::function<void()> check_interrupt = [] {};  // throws to stop tuning
  // Set for work in the background, which calls it from any thread. It may wait, or throw.
  std::function<void()> give_way = nullptr;

  bool in_background() const { return give_way != nullptr; }
  bool Allows(const std::string& tactic) const;

  // Starts from the environment, and applies `overrides`, a JSON object.
  static Settings Read(const std::string& overrides);
};

}  // namespace ci8
