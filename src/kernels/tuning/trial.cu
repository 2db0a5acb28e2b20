// The tuner's test data, and its comparison of a candidate's output with the expected one.
// `type` counts as DType does: int8, uint8, int32, float32, float16, int64.
namespace ci8 {

inline unsigned Scramble(unsigned bits) {
  bits = (bits ^ bits >> 16) * 0x9E3779B1u;
  bits = (bits ^ bits >> 15) * 0x85EBCA77u;
  return bits ^ bits >> 16;
}

// Values of random size, mostly small like real activations, so that not every output saturates.
// Floats are such values times `unit`.
extern "C" __global__ void Fill(void* data, int64 count, int type, float unit, unsigned seed) {
  for (int64 i = GlobalThread(); i < count; i += int64(gridDim.x) * blockDim.x) {
    const unsigned bits = Scramble(Scramble(i) + seed);
    const int shift = bits >> 8 & 7;
    const int value = type == 1 ? uint8(bits) >> shift : int8(bits) >> shift;
    if (type == 3) {
      static_cast<float*>(data)[i] = value * unit;
    } else if (type == 4) {
      static_cast<unsigned short*>(data)[i] = Float16Bits(value * unit);
    } else if (type == 5) {
      static_cast<int64*>(data)[i] = value;
    } else if (type == 2) {
      static_cast<int*>(data)[i] = value;
    } else {
      static_cast<uint8*>(data)[i] = value;
    }
  }
}

// Holds a stream back while the host enqueues what follows.
extern "C" __global__ void Pause(int64 clocks) {
  if (GlobalThread() != 0) return;
  for (const int64 start = clock64(); clock64() - start < clocks;) {
  }
}

inline double Element(const void* data, int64 i, int type) {
  if (type == 0) return static_cast<const int8*>(data)[i];
  if (type == 1) return static_cast<const uint8*>(data)[i];
  if (type == 5) return static_cast<const int64*>(data)[i];
  if (type == 4) return FromFloat16Bits(static_cast<const unsigned short*>(data)[i]);
  return type == 2 ? double(static_cast<const int*>(data)[i]) : static_cast<const float*>(data)[i];
}

struct Tally {
  unsigned long long different, far;
  float largest;  // of the finite expected values
};

extern "C" __global__ void FindLargest(const void* expected, int64 count, int type, Tally* tally) {
  float largest = 0;
  for (int64 i = GlobalThread(); i < count; i += int64(gridDim.x) * blockDim.x) {
    const float size = fabs(Element(expected, i, type));
    if (size < 3e38f) largest = fmaxf(largest, size);
  }
  if (largest > tally->largest)
    atomicMax(reinterpret_cast<int*>(&tally->largest), __float_as_int(largest));
}

// Counts the elements that differ, and those that differ by more than `limit`. Floats may differ by
// their rounding, and by `noise` times the largest.
extern "C" __global__ void Compare(const void* actual, const void* expected, int64 count, int type,
                                   float limit, float noise, Tally* tally) {
  unsigned different = 0, far = 0;
  for (int64 i = GlobalThread(); i < count; i += int64(gridDim.x) * blockDim.x) {
    const double a = Element(actual, i, type), b = Element(expected, i, type);
    if (a == b || (a != a && b != b)) continue;
    const double distance =
        fabs(a - b) - (type == 3 || type == 4 ? 1e-3 * fabs(b) + noise * tally->largest : 0);
    different += !(distance <= 0);
    far += !(distance <= limit);
  }
  if (different) atomicAdd(&tally->different, different);
  if (far) atomicAdd(&tally->far, far);
}

}  // namespace ci8
