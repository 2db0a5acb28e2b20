cmake_minimum_required(VERSION 3.26)
project(tvm_cudnn_int8 LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_SKIP_RPATH ON)

# Only headers are needed: the driver, NVRTC and cuDNN are opened at run time. Each is looked for
# in the wheels, then on the system; -D<NAME>_INCLUDE_DIR names another. scikit-build-core puts
# Python's site-packages folders in CMAKE_PREFIX_PATH.
function(find_headers variable header wheel_folder)
  list(TRANSFORM CMAKE_PREFIX_PATH APPEND "/${wheel_folder}" OUTPUT_VARIABLE hints)
  find_path(${variable} ${header} HINTS ${hints} PATHS ENV CUDA_PATH /usr/local/cuda
            PATH_SUFFIXES include REQUIRED)
  include_directories(SYSTEM "${${variable}}")
  set(found_headers ${found_headers} "-D${variable}=${${variable}}" PARENT_SCOPE)
endfunction()
find_headers(CUDA_INCLUDE_DIR cuda.h nvidia/cu13/include)
find_headers(NVRTC_INCLUDE_DIR nvrtc.h nvidia/cu13/include)
find_headers(CUDNN_INCLUDE_DIR cudnn_graph.h nvidia/cudnn/include)
find_headers(JSON_INCLUDE_DIR nlohmann/json.hpp nlohmann_json/include)
find_headers(TVM_FFI_INCLUDE_DIR tvm/ffi/function.h tvm_ffi/include)
find_headers(DLPACK_INCLUDE_DIR dlpack/dlpack.h tvm_ffi/include)
include_directories(src)

# The reference executor must round exactly where its source says.
add_compile_options(-Wall -Wextra -ffp-contract=off)
# A kind of layer or step that a switch or a table of traits leaves out must not build.
add_compile_options(-Werror=switch -Werror=missing-field-initializers)

file(GLOB kernel_sources CONFIGURE_DEPENDS src/kernels/*/*
     src/program/operators.h src/program/weight_layout.h)
add_custom_command(
  OUTPUT kernel_sources.cc
  COMMAND "${CMAKE_COMMAND}" "-DSOURCES=${kernel_sources}" -DOUTPUT=kernel_sources.cc
          -P "${PROJECT_SOURCE_DIR}/cmake/embed_sources.cmake"
  DEPENDS ${kernel_sources} cmake/embed_sources.cmake
  VERBATIM)

# The cache tells by this digest that the runtime has changed.
file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS src/*.cc src/*.h src/*.cu src/*.cuh)
add_custom_command(
  OUTPUT source_digest.cc
  COMMAND "${CMAKE_COMMAND}" "-DSOURCES=${all_sources}" -DOUTPUT=source_digest.cc
          -P "${PROJECT_SOURCE_DIR}/cmake/digest_sources.cmake"
  DEPENDS ${all_sources} cmake/digest_sources.cmake
  VERBATIM)

file(GLOB_RECURSE runtime_sources CONFIGURE_DEPENDS src/*.cc)
list(FILTER runtime_sources EXCLUDE REGEX "/(bindings/(ffi|tvm19)_[a-z]+|bridge/[a-z]+).cc$")
add_library(runtime OBJECT ${runtime_sources} kernel_sources.cc source_digest.cc)
# Reading these for every file takes a third of the build.
target_precompile_headers(runtime PRIVATE <algorithm> <cmath> <functional> <map> <memory> <mutex>
                          <optional> <sstream> <string> <vector> <cuda.h>)
find_package(Threads REQUIRED)

# The engine under one binding, twice: as a library for the package to load, and as one object file,
# which `export_library` links into what it writes. TVM's symbols come from the process.
function(add_runtime suffix)
  add_library(binding${suffix} OBJECT ${ARGN})
  set(objects $<TARGET_OBJECTS:runtime> $<TARGET_OBJECTS:binding${suffix}>)
  add_custom_command(
    OUTPUT runtime${suffix}.o
    COMMAND "${CMAKE_LINKER}" -r -x -o runtime${suffix}.o "$<FILTER:${objects},EXCLUDE,[.][gp]ch$>"
    DEPENDS runtime binding${suffix} ${objects}
    COMMAND_EXPAND_LISTS VERBATIM)
  add_custom_target(runtime_object${suffix} ALL DEPENDS runtime${suffix}.o)
  install(FILES "${PROJECT_BINARY_DIR}/runtime${suffix}.o" DESTINATION .)

  set(library tvm_cudnn_int8${suffix})
  add_library(${library} MODULE ${objects})
  target_link_libraries(${library} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${library} PRIVATE -Wl,-z,nodelete)
  install(TARGETS ${library} LIBRARY DESTINATION .)
endfunction()

add_runtime("" src/bindings/ffi_module.cc src/bindings/ffi_shortcut.cc src/bindings/ffi_streams.cc)
target_sources(tvm_cudnn_int8 PRIVATE src/bindings/ffi_carrier.cc)
add_runtime(_tvm19 src/bindings/tvm19_abi.cc src/bindings/tvm19_module.cc)

# It takes the name, and the versions of the symbols, that TVM was linked to.
add_library(cudart_bridge MODULE src/bridge/cudart.cc)
target_link_libraries(cudart_bridge PRIVATE ${CMAKE_DL_LIBS})
target_link_options(cudart_bridge PRIVATE -Wl,-soname,libcudart.so.13 -Wl,--default-symver)
install(TARGETS cudart_bridge LIBRARY DESTINATION .)

option(ALSO_FOR_AARCH64 "Also build the runtime that libraries for ARM hosts carry" OFF)
if(ALSO_FOR_AARCH64)
  find_program(AARCH64_COMPILER aarch64-linux-gnu-g++ REQUIRED)
  include(ExternalProject)
  ExternalProject_Add(
    aarch64
    SOURCE_DIR "${PROJECT_SOURCE_DIR}"
    BINARY_DIR "${PROJECT_BINARY_DIR}/aarch64"
    CMAKE_ARGS ${found_headers} -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux
               -DCMAKE_SYSTEM_PROCESSOR=aarch64 "-DCMAKE_CXX_COMPILER=${AARCH64_COMPILER}"
               "-DCMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER}"
               "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}" -DCMAKE_INSTALL_PREFIX=<INSTALL_DIR>
               -DCMAKE_CXX_FLAGS=-Wno-psabi
    BUILD_COMMAND "${CMAKE_COMMAND}" --build . --target runtime_object
    BUILD_ALWAYS ON
    INSTALL_COMMAND "")
  install(FILES "${PROJECT_BINARY_DIR}/aarch64/runtime.o" DESTINATION aarch64)
endif()
