# Builds against the headers and libraries in TVM's wheels. Python only tells where they are.
PYTHON ?= python3
PROGRAM ?= run_model

package = $(shell $(PYTHON) -c "import importlib.util as u; print(*u.find_spec('$(1)').submodule_search_locations)")
TVM := $(call package,tvm)
TVM_FFI := $(call package,tvm_ffi)
NVIDIA := $(call package,nvidia)
FOLDERS := $(TVM)/lib $(TVM_FFI)/lib $(NVIDIA:%=%/cu13/lib) $(NVIDIA:%=%/cudnn/lib)

# Old-style search paths also serve the libraries that the model opens.
$(PROGRAM): run_model.cc
	$(CXX) -std=c++17 -O1 -Wall -isystem $(TVM_FFI)/include $< -o $@ \
		$(FOLDERS:%=-L%) $(FOLDERS:%=-Wl,-rpath,%) -Wl,--disable-new-dtags \
		-Wl,--no-as-needed -ltvm_runtime -ltvm_ffi -ldl
