#include "jit/disk_cache.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <tuple>
#include <vector>

#include "support/checksum.h"

namespace ci8 {
namespace {

constexpr mode_t kOthersRead = S_IRGRP | S_IROTH;
constexpr char kOnlyNewEntries[] = "/only-new-entries";  // an empty file, which an import removes

mode_t ModeOf(const std::string& path) {
  struct stat status;
  return stat(path.c_str(), &status) == 0 ? status.st_mode : 0;
}

DiskCache::LockedFolder OpenForLocking(const std::string& path) {
  DIR* const opened = opendir(path.c_str());
  if (!opened) return nullptr;
  return {opened, [owner = getpid()](DIR* folder) {
            // Closing alone would leave the lock with any child that was forked meanwhile.
            if (getpid() == owner) flock(dirfd(folder), LOCK_UN);
            closedir(folder);
          }};
}

// Covers the key too, so a file under the wrong name is no match.
std::string Seal(const std::string& key, std::string_view value) {
  return Digest(key + std::string(value)) + "\n";
}

}  // namespace

// Entries hold GPU code, so they are read only from where no other user can write.
bool DiskCache::IsPrivate() const {
  struct stat status;
  return !folder_.empty() && stat(folder_.c_str(), &status) == 0 &&
         (status.st_uid == geteuid() || status.st_uid == 0) &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

std::string DiskCache::PathOf(const std::string& key) const { return folder_ + "/" + Digest(key); }

std::optional<std::string> DiskCache::Get(const std::string& key) const {
  if (!IsPrivate()) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(PathOf(key), std::ios::binary).rdbuf();
  const std::string bytes = contents.str();
  const size_t start = bytes.find('\n') + 1;
  std::string value = bytes.substr(start);
  if (bytes.compare(0, start, Seal(key, value)) != 0) return std::nullopt;
  return value;
}

bool DiskCache::Put(const std::string& key, const std::string& value) const {
  if (folder_.empty()) return false;
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(folder_).parent_path(), ignored);
  if (mkdir(folder_.c_str(), S_IRWXU) == 0) std::ofstream(folder_ + kOnlyNewEntries).close();
  // A read-only folder binds root too.
  if (!IsPrivate() || !(ModeOf(folder_) & S_IWUSR)) return false;

  // Readers see the whole file or none, even if this process is killed.
  std::string partial = folder_ + "/partial.XXXXXX";
  const int file = mkstemp(partial.data());
  if (file < 0) return false;
  // Those who could read an imported entry can read what replaces it.
  const std::string path = PathOf(key);
  if (const mode_t others = ModeOf(path) & kOthersRead) fchmod(file, S_IRUSR | others);
  const std::string bytes = Seal(key, value) + value;
  const bool written =
      write(file, bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size());
  if (close(file) != 0 || !written || std::rename(partial.c_str(), path.c_str()) != 0) {
    unlink(partial.c_str());
    return false;
  }
  return true;
}

bool DiskCache::Adopt(const std::string& key) const {
  const std::string path = PathOf(key);
  const mode_t mode = ModeOf(path);
  if (!(mode & kOthersRead) || !(mode & S_IWUSR)) return false;
  chmod(path.c_str(), mode & (S_IRUSR | kOthersRead));
  return true;
}

DiskCache::Turn::Turn(const DiskCache& cache, const std::function<void()>& check_interrupt)
    : folder_(cache.IsPrivate() ? OpenForLocking(cache.folder_) : nullptr) {
  for (int milliseconds = 0; folder_ && milliseconds < 10'000; ++milliseconds) {
    if (flock(dirfd(folder_.get()), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    check_interrupt();
    usleep(1000);
  }
}

DiskCache::LockedFolder DiskCache::AnnounceTuning() const {
  const LockedFolder above = IsPrivate() ? OpenForLocking(folder_ + "/..") : nullptr;
  if (above) flock(dirfd(above.get()), LOCK_SH | LOCK_NB);
  return above;
}

bool DiskCache::MayHoldOlderEntries() const {
  return IsPrivate() && !ModeOf(folder_ + kOnlyNewEntries);
}

void DiskCache::Trim(uintmax_t most_bytes) const {
  namespace fs = std::filesystem;
  if (!IsPrivate()) return;
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> files;
  uintmax_t total = 0;
  std::error_code failed, gone;
  for (fs::directory_iterator entry(folder_, failed), end; entry != end; entry.increment(failed)) {
    const uintmax_t size = entry->file_size(gone);
    if (gone || size == 0) continue;
    files.emplace_back(entry->last_write_time(gone), size, entry->path());
    total += size;
  }
  std::sort(files.begin(), files.end());
  for (const auto& [time, size, path] : files) {
    if (total <= most_bytes) break;
    fs::remove(path, gone);
    total -= size;
  }
}

}  // namespace ci8
