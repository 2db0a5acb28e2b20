#include "engine/disk_cache.h"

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

std::optional<std::string> DiskCache::Get(const std::string& key) const {
  if (!IsPrivate()) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(folder_ + "/" + Digest(key), std::ios::binary).rdbuf();
  const std::string bytes = contents.str();
  const size_t start = bytes.find('\n') + 1;
  std::string value = bytes.substr(start);
  if (bytes.compare(0, start, Seal(key, value)) != 0) return std::nullopt;
  return value;
}

void DiskCache::Put(const std::string& key, const std::string& value) const {
  if (folder_.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(folder_).parent_path(), ignored);
  mkdir(folder_.c_str(), S_IRWXU);
  if (!IsPrivate()) return;

  // Readers see the whole file or none, even if this process is killed.
  std::string partial = folder_ + "/partial.XXXXXX";
  const int file = mkstemp(partial.data());
  if (file < 0) return;
  const std::string bytes = Seal(key, value) + value;
  const bool written =
      write(file, bytes.data(), bytes.size()) == static_cast<ssize_t>(bytes.size());
  if (close(file) != 0 || !written ||
      std::rename(partial.c_str(), (folder_ + "/" + Digest(key)).c_str()) != 0) {
    unlink(partial.c_str());
  }
}

DiskCache::Turn::Turn(const DiskCache& cache, const std::function<void()>& check_interrupt)
    : folder_(cache.IsPrivate() ? opendir(cache.folder_.c_str()) : nullptr, closedir) {
  for (int milliseconds = 0; folder_ && milliseconds < 10'000; ++milliseconds) {
    if (flock(dirfd(folder_.get()), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    check_interrupt();
    usleep(1000);
  }
}

void DiskCache::Trim(uintmax_t most_bytes) const {
  namespace fs = std::filesystem;
  if (!IsPrivate()) return;
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> files;
  uintmax_t total = 0;
  std::error_code failed, gone;
  for (fs::directory_iterator entry(folder_, failed), end; entry != end; entry.increment(failed)) {
    const uintmax_t size = entry->file_size(gone);
    if (gone) continue;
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
