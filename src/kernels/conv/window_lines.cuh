// What a warp's 16 consecutive pixels see through a window that keeps the image's size: a line of
// pixels for each row of the window. Lane 4 g + t has chunk t of each slab, for pixels g and g + 8.
#pragma once

#include "conv.cuh"
#include "copies.cuh"

namespace ci8 {

template <class Seen, int kSlabs>
struct WindowLines {
  static constexpr int kPixels = 16 + (WindowX::kSize - 1) * WindowX::kDilation;
  static constexpr int kLineBytes = 64 * kPixels, kWarpBytes = WindowY::kSize * kSlabs * kLineBytes;
  char *padding, *own;

  // Which rows and columns of a pixel's window are inside the image.
  struct Borders {
    int top, left;

    Borders(int pixel)
        : top(WindowY::Start(unsigned(pixel) % Seen::kPixels / Seen::kWidth)),
          left(WindowX::Start(unsigned(pixel) % Seen::kWidth)) {}
    bool Inside(int y, int x) const {
      const int down = y * WindowY::kDilation, across = x * WindowX::kDilation;
      return (down == WindowY::kPadBefore || unsigned(top + down) < Seen::kHeight) &&
             (across == WindowX::kPadBefore || unsigned(left + across) < Seen::kWidth);
    }
  };

  // A chunk of padding for each lane comes first, so that reading it adds no bank conflict.
  explicit WindowLines(char* room)
      : padding(room + threadIdx.x % 32 * 16), own(padding + 512 + threadIdx.x / 32 * kWarpBytes) {}

  void FillPadding(unsigned fill) const {
    if (threadIdx.x < 32) Pack<uint8, 16>::Filled(fill).Store(padding);
  }

  // `pixel` is this lane's first, of `count`.
  void Fetch(const KernelParams& params, int pixel, unsigned count) const {
    const int channel = threadIdx.x % 4 * 16;
    const char* first =
        static_cast<const char*>(params.input) + int64(pixel) * Seen::kPitch + channel;
#pragma unroll
    for (int line = 0; line < WindowY::kSize * kSlabs; ++line) {
      const int down = WindowY::Start(line / kSlabs * WindowY::kDilation), slab = line % kSlabs;
#pragma unroll
      for (int i = 0; i < kPixels; i += 8) {
        const int on = down * Seen::kWidth + WindowX::Start(i);
        if (unsigned(pixel + on) < count &&
            (i + 8 <= kPixels || i + threadIdx.x % 32 / 4 < kPixels) &&
            (64 * slab + 64 <= Seen::kPaddedChannels ||
             64 * slab + channel < Seen::kPaddedChannels)) {
          CopyChunk(SharedAddress(own + line * kLineBytes + 64 * i),
                    first + int64(on) * Seen::kPitch + 64 * slab);
        }
      }
    }
  }

  Pack<uint8, 16> Read(const Borders& borders, int pixel, int y, int x, int slab) const {
    const int at = (y * kSlabs + slab) * kLineBytes + 64 * (pixel + x * WindowX::kDilation);
    return Pack<uint8, 16>::Load(borders.Inside(y, x) ? own + at : padding);
  }
};

}  // namespace ci8
