# Writes OUTPUT, a C++ file that holds one digest of the contents of all SOURCES.
set(digests "")
foreach(source IN LISTS SOURCES)
  file(SHA256 "${source}" digest)
  string(APPEND digests "${digest}")
endforeach()
string(SHA256 digest "${digests}")
file(WRITE "${OUTPUT}" "#include \"jit/revision.h\"

const char ci8::kSourceDigest[] = \"${digest}\";
")
