# Writes OUTPUT, a C++ file that holds the text of each of SOURCES, for NVRTC to compile at run time.
set(entries "")
foreach(source IN LISTS SOURCES)
  file(READ "${source}" text)
  get_filename_component(name "${source}" NAME)
  string(APPEND entries "      {\"${name}\", R\"ci8(${text})ci8\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"jit/sources.h\"

const std::vector<ci8::cuda::SourceFile>& ci8::KernelSources() {
  static const auto* sources = new std::vector<cuda::SourceFile>{
${entries}  };
  return *sources;
}
")
