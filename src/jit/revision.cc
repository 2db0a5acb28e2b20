#include "jit/revision.h"

#include <map>
#include <set>
#include <string_view>

#include "jit/sources.h"
#include "support/checksum.h"
#include "support/error.h"

namespace ci8 {
namespace {

struct KernelFile {
  std::string digest;
  std::vector<std::string> includes;
};

// A file counts if its name stands in quotes, even in a branch that the preprocessor drops.
std::vector<std::string> NamedIn(std::string_view text) {
  std::vector<std::string> names;
  for (const cuda::SourceFile& file : KernelSources()) {
    if (text.find('"' + std::string(file.name) + '"') != text.npos) names.push_back(file.name);
  }
  return names;
}

// Each is read once, since a key is made for every layer at every batch size.
const KernelFile& FileNamed(const std::string& name) {
  static const auto* files = [] {
    auto* all = new std::map<std::string, KernelFile>;
    for (const auto& [name, text] : KernelSources()) (*all)[name] = {Digest(text), NamedIn(text)};
    return all;
  }();
  return files->at(name);
}

void AddIncludes(const std::vector<std::string>& names, std::set<std::string>& files) {
  for (const std::string& name : names) {
    if (files.insert(name).second) AddIncludes(FileNamed(name).includes, files);
  }
}

}  // namespace

std::string RuntimeRevision() { return Concat(kSourceDigest, " NVRTC ", cuda::NvrtcVersion()); }

std::string CubinKey(const std::string& source, cuda::Target target) {
  std::string key = Concat("cubin NVRTC ", cuda::NvrtcVersion(target.architecture));
  for (const std::string& option : cuda::NvrtcOptions(target)) key += " " + option;
  std::set<std::string> files;
  AddIncludes(NamedIn(source), files);
  for (const std::string& name : files) key += "\n" + name + " " + FileNamed(name).digest;
  return key + "\n" + source;
}

}  // namespace ci8
