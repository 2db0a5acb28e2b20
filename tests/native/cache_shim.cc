// Gives tests the disk cache through ctypes, since the engine reaches it only with a GPU.
#include <cstring>

#include "jit/disk_cache.h"

extern "C" {

void Put(const char* folder, const char* key, const char* value) {
  ci8::DiskCache(folder).Put(key, value);
}

// The value's length, or -1.
long Get(const char* folder, const char* key, char* buffer) {
  const auto value = ci8::DiskCache(folder).Get(key);
  if (!value) return -1;
  std::memcpy(buffer, value->data(), value->size());
  return value->size();
}

// Calls `waiting` while another holds the turn, and `holding` once it has it.
void TakeTurn(const char* folder, void (*waiting)(), void (*holding)()) {
  const ci8::DiskCache::Turn turn(ci8::DiskCache(folder), waiting);
  holding();
}

void Trim(const char* folder, long most_bytes) { ci8::DiskCache(folder).Trim(most_bytes); }
}
