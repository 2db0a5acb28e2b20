#include "jit/prebuilt.h"

#include <cstring>
#include <nlohmann/json.hpp>
#include <string_view>

#include "support/checksum.h"
#include "support/error.h"

namespace ci8 {
namespace {

using Json = nlohmann::json;

// It follows the entries, which are a CBOR map of byte strings.
struct Footer {
  uint32_t size, checksum;
  char magic[8];
};
constexpr std::string_view kMagic = "CI8KERNS";

std::string WithoutMinorVersion(std::string cubin_key) {
  const size_t dot = cubin_key.find('.');
  return cubin_key.erase(dot, cubin_key.find(' ', dot) - dot);
}

}  // namespace

Prebuilt::Prebuilt(std::string& saved) {
  Footer footer;
  if (saved.size() < sizeof footer) return;
  const size_t end = saved.size() - sizeof footer;
  std::memcpy(&footer, &saved[end], sizeof footer);
  if (std::string_view(footer.magic, sizeof footer.magic) != kMagic) return;
  const UsageError damaged("the library's kernels are damaged: copy or compile it again");
  if (footer.size > end) throw damaged;
  const std::string_view body(&saved[end - footer.size], footer.size);
  if (Crc32(body) != footer.checksum) throw damaged;
  try {
    const Json entries = Json::from_cbor(body);
    for (const auto& [digest, value] : entries.items())
      entries_[digest].assign(value.get_binary().begin(), value.get_binary().end());
  } catch (const Json::exception&) {
    throw damaged;
  }
  saved.resize(end - footer.size);
}

std::optional<std::string> Prebuilt::Get(const std::string& key) const {
  std::lock_guard lock(mutex_);
  const auto found = entries_.empty() ? entries_.end() : entries_.find(Digest(key));
  return found == entries_.end() ? std::nullopt : std::optional(found->second);
}

void Prebuilt::Put(const std::string& key, std::string value) {
  std::lock_guard lock(mutex_);
  entries_[Digest(key)] = std::move(value);
}

std::optional<std::string> Prebuilt::Cubin(const std::string& key) const {
  return Get(WithoutMinorVersion(key));
}

void Prebuilt::PutCubin(const std::string& key, std::string cubin) {
  Put(WithoutMinorVersion(key), std::move(cubin));
}

std::string Prebuilt::Serialize() const {
  std::lock_guard lock(mutex_);
  if (entries_.empty()) return "";
  Json entries;
  for (const auto& [digest, value] : entries_)
    entries[digest] = Json::binary(std::vector<uint8_t>(value.begin(), value.end()));
  std::string body;
  Json::to_cbor(entries, body);
  Footer footer{static_cast<uint32_t>(body.size()), Crc32(body), {}};
  kMagic.copy(footer.magic, sizeof footer.magic);
  return body.append(reinterpret_cast<const char*>(&footer), sizeof footer);
}

}  // namespace ci8
