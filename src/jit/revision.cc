#include "jit/revision.h"

#include <map>
#include <string_view>

#include "jit/sources.h"
#include "support/checksum.h"
#include "support/error.h"

namespace ci8 {
namespace {

// A file counts if its name stands in quotes, even in a branch that the preprocessor drops.
void AddIncludes(std::string_view text, std::map<std::string, const char*>& files) {
  for (const cuda::SourceFile& file : KernelSources()) {
    const bool named = text.find('"' + std::string(file.name) + '"') != text.npos;
    if (named && files.emplace(file.name, file.text).second) AddIncludes(file.text, files);
  }
}

}  // namespace

std::string RuntimeRevision() { return Concat(kSourceDigest, " NVRTC ", cuda::NvrtcVersion()); }

std::string CubinKey(const std::string& source, cuda::Target target) {
  std::string key = Concat("cubin NVRTC ", cuda::NvrtcVersion(target.architecture));
  for (const std::string& option : cuda::NvrtcOptions(target)) key += " " + option;
  std::map<std::string, const char*> files;
  AddIncludes(source, files);
  for (const auto& [name, text] : files) key += "\n" + name + " " + Digest(text);
  return key + "\n" + source;
}

}  // namespace ci8
