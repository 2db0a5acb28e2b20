#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdio>

namespace ci8 {

// A line on standard error that counts finished work, if that is a terminal and it has an activity.
class Progress {
 public:
  Progress(const char* activity, size_t total)
      : activity_(activity), total_(total), shown_(activity && total > 0 && isatty(STDERR_FILENO)) {
    Show(0);
  }
  ~Progress() {
    if (shown_) std::fputs("\r\033[K", stderr);
  }

  void Advance() { Show(++done_); }

 private:
  void Show(size_t done) const {
    if (!shown_) return;
    std::fprintf(stderr, "\rTuning for this GPU, once: %s %zu/%zu\033[K", activity_, done, total_);
  }

  const char* activity_;
  size_t total_;
  bool shown_;
  std::atomic<size_t> done_{0};
};

}  // namespace ci8
