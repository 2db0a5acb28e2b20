#pragma once

#include <locale.h>

namespace ci8 {

// Gives the thread its locale back. Up to 12.6.0, NVRTC leaves it in the C locale, where the
// caller's Python would read and write its files as ASCII.
class KeptLocale {
 public:
  KeptLocale() = default;
  ~KeptLocale() { uselocale(before_); }
  KeptLocale(const KeptLocale&) = delete;
  KeptLocale& operator=(const KeptLocale&) = delete;

 private:
  const locale_t before_ = uselocale(nullptr);
};

}  // namespace ci8
