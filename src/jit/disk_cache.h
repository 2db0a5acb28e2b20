#pragma once

#include <dirent.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace ci8 {

// One checksummed file for each key. A file that is missing, damaged or cannot be written costs
// time only, so nothing here throws.
class DiskCache {
 public:
  using LockedFolder = std::shared_ptr<DIR>;

  explicit DiskCache(const std::string& folder) : folder_(folder.empty() ? "" : folder + "/v1") {}

  std::optional<std::string> Get(const std::string& key) const;
  // Returns whether it was stored.
  bool Put(const std::string& key, const std::string& value) const;

  // Whether the entry came from outside, as by `cache import`, and is met for the first time. Its
  // mode tells: an entry that was written or adopted here is private, or else read-only.
  bool Adopt(const std::string& key) const;

  // False if it is empty, or this release made it and nothing has been imported since.
  bool MayHoldOlderEntries() const;

  // Removes the oldest files until the rest take at most `most_bytes`.
  void Trim(uintmax_t most_bytes = uintmax_t{1} << 30) const;

  // Processes that share a cache take turns to time candidates, so that they do not slow each
  // other's. One that has waited for ten seconds goes ahead.
  class Turn {
   public:
    Turn(const DiskCache& cache, const std::function<void()>& check_interrupt);

   private:
    LockedFolder folder_;
  };

  // While the result lives, `cache export` waits for the entries that are still to come.
  LockedFolder AnnounceTuning() const;

 private:
  bool IsPrivate() const;
  std::string PathOf(const std::string& key) const;

  std::string folder_;
};

}  // namespace ci8
