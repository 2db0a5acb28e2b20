#include "support/library_copy.h"

#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include <filesystem>

namespace ci8 {
namespace {

struct Files {
  int original, copy;
  std::string name;  // of the copy, to the loader
};

// Maps each whole page that is never written from the original instead, and frees the copy's.
int ShareUnwrittenPages(dl_phdr_info* loaded, size_t, void* data) {
  const Files& files = *static_cast<Files*>(data);
  if (files.name != loaded->dlpi_name) return 0;
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  for (int i = 0; i < loaded->dlpi_phnum; ++i) {
    const auto& segment = loaded->dlpi_phdr[i];
    const uintptr_t skipped = -segment.p_offset % page;
    if (segment.p_type != PT_LOAD || segment.p_flags & PF_W || segment.p_filesz < skipped + page)
      continue;
    const uintptr_t offset = segment.p_offset + skipped;
    const uintptr_t size = (segment.p_filesz - skipped) / page * page;
    void* const start = reinterpret_cast<void*>(loaded->dlpi_addr + segment.p_vaddr + skipped);
    const int access = PROT_READ | (segment.p_flags & PF_X ? PROT_EXEC : 0);
    if (mmap(start, size, access, MAP_PRIVATE | MAP_FIXED, files.original, offset) == start)
      fallocate(files.copy, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size);
  }
  return 1;
}

}  // namespace

// The loader knows a library by its file and by its name, so the copy is a file in memory, which
// stays open to keep that name its own.
std::optional<SharedLibrary> LoadAnotherCopy(const std::string& path) {
  Files files{open(path.c_str(), O_RDONLY | O_CLOEXEC), memfd_create("library copy", MFD_CLOEXEC),
              ""};
  std::error_code missing;
  files.name = std::filesystem::canonical("/proc/self/fd", missing) / std::to_string(files.copy);
  ssize_t sent;
  while ((sent = sendfile(files.copy, files.original, nullptr, 1 << 30)) > 0) {
  }
  const auto library = sent == 0 && !missing ? SharedLibrary::Open(files.name) : std::nullopt;
  if (library) dl_iterate_phdr(ShareUnwrittenPages, &files);
  if (!library) close(files.copy);
  close(files.original);
  return library;
}

}  // namespace ci8
