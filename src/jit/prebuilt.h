#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

namespace ci8 {

// Kernels that were compiled with a model and travel in its library, and notes on where they run.
// Any thread may use it.
class Prebuilt {
 public:
  // Takes what Serialize wrote off the end of `saved`, if it is there. Throws if that is damaged.
  explicit Prebuilt(std::string& saved);

  std::optional<std::string> Get(const std::string& key) const;
  void Put(const std::string& key, std::string value);

  // By CubinKey. A cubin serves whichever minor version of NVRTC is installed.
  std::optional<std::string> Cubin(const std::string& key) const;
  void PutCubin(const std::string& key, std::string cubin);

  // Empty if it holds nothing.
  std::string Serialize() const;

 private:
  mutable std::mutex mutex_;
  std::map<std::string, std::string> entries_;  // by their keys' digests
};

}  // namespace ci8
