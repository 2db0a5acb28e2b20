#include "support/settings.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "support/error.h"
#include "support/shared_library.h"

namespace ci8 {
namespace {

std::string Environment(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::string DefaultCacheFolder() {
  if (auto chosen = Environment("TVM_CUDNN_INT8_CACHE_DIR"); !chosen.empty()) return chosen;
  if (auto cache = Environment("XDG_CACHE_HOME"); !cache.empty()) return cache + "/tvm_cudnn_int8";
  const std::string home = Environment("HOME");
  return home.empty() ? "" : home + "/.cache/tvm_cudnn_int8";
}

bool IsOn(std::string value) {
  for (char& letter : value) letter = std::tolower(static_cast<unsigned char>(letter));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

std::vector<std::string> SplitAtCommas(std::string text) {
  std::replace(text.begin(), text.end(), ',', ' ');
  std::istringstream words(text);
  return {std::istream_iterator<std::string>(words), {}};
}

Settings::Tuning ReadTuning(const std::string& name) {
  if (name.empty() || name == "background") return Settings::Tuning::kBackground;
  if (name == "wait") return Settings::Tuning::kWait;
  if (name == "off") return Settings::Tuning::kOff;
  throw UsageError(Concat("tuning is 'background', 'wait' or 'off', not '", name, "'"));
}

}  // namespace

bool Settings::Allows(const std::string& tactic) const {
  return tactics.empty() || std::count(tactics.begin(), tactics.end(), tactic);
}

Settings Settings::Read(const std::string& overrides) {
  const auto given = nlohmann::json::parse(overrides);
  Settings settings;
  settings.executor = given.value("executor", Environment("TVM_CUDNN_INT8_EXECUTOR"));
  const auto tactics =
      given.value<nlohmann::json>("tactics", Environment("TVM_CUDNN_INT8_TACTICS"));
  settings.tactics = tactics.is_string() ? SplitAtCommas(tactics.get<std::string>())
                                         : tactics.get<std::vector<std::string>>();
  settings.cache_folder = given.value("cache_dir", DefaultCacheFolder());
  settings.tf32 = given.value("tf32", IsOn(Environment("TVM_CUDNN_INT8_TF32")));
  settings.tuning = ReadTuning(given.value("tuning", Environment("TVM_CUDNN_INT8_TUNING")));
  settings.feature_level = std::atoi(Environment("TVM_CUDNN_INT8_TEST_FEATURE_LEVEL").c_str());
  AddLibraryFolders(given.value("library_folders", std::vector<std::string>{}));

  if (!settings.executor.empty() && settings.executor != "cuda" &&
      settings.executor != "reference") {
    throw UsageError(
        Concat("the executor is 'cuda' or 'reference', not '", settings.executor, "'"));
  }
  std::sort(settings.tactics.begin(), settings.tactics.end());
  return settings;
}

}  // namespace ci8
