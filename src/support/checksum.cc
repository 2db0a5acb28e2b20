#include "support/checksum.h"

#include <array>
#include <cinttypes>
#include <cstdio>

namespace ci8 {
namespace {

// A model's weights pass through this at each load, so it takes many bytes a step.
constexpr size_t kStep = 16;

// Table `n` gives the remainder of a byte that `n` zeros follow.
constexpr auto CrcTables() {
  std::array<std::array<uint32_t, 256>, kStep> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit)
        remainder = (remainder >> 1) ^ (remainder & 1) * 0xEDB88320u;
      table[byte] = remainder;
    }
  }
  return tables;
}

}  // namespace

uint32_t Crc32(std::string_view bytes) {
  static constexpr auto kTables = CrcTables();
  uint32_t crc = ~0u;
  for (; bytes.size() >= kStep; bytes.remove_prefix(kStep)) {
    uint32_t next = 0;
    for (size_t i = 0; i < kStep; ++i, crc >>= 8)
      next ^= kTables[kStep - 1 - i][(crc ^ bytes[i]) & 0xFF];
    crc = next;
  }
  for (unsigned char byte : bytes) crc = kTables[0][(crc ^ byte) & 0xFF] ^ (crc >> 8);
  return ~crc;
}

std::string Digest(std::string_view bytes) {
  uint64_t fnv = 0xCBF29CE484222325u;
  for (unsigned char byte : bytes) fnv = (fnv ^ byte) * 0x100000001B3u;
  char text[25];
  std::snprintf(text, sizeof text, "%016" PRIx64 "%08" PRIx32, fnv, Crc32(bytes));
  return text;
}

}  // namespace ci8
