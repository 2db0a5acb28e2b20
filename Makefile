PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# TVM 0.19 and apache-tvm cannot share an environment.
RELAY_VENV ?= .venv-relay
FUZZ_SECONDS ?= 60
# The extra with NVIDIA's libraries: cu12 or cu13.
CUDA := $(shell $(PYTHON) cmake/pick_cuda.py)

# SLOW=1 adds the tests that are marked slow, and installs what they need.
ifdef SLOW
EXTRAS := demo,dev,ray,tensorflow,torch
else
EXTRAS := demo,dev,tensorflow,torch
MARKS := -m "not slow"
endif
TOOLS := $(VENV)/installed-$(EXTRAS)
# On a machine with a GPU, PYTEST_ARGS=--require-gpu makes sure that no test skips for want of one.
PYTEST = -m pytest -n auto --dist loadgroup $(MARKS) $(PYTEST_ARGS)

PACKAGE_FILES := pyproject.toml setup.py CMakeLists.txt $(shell find cmake src -type f)
NATIVE_FILES := $(shell find src tests/native examples -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
FUZZED_FILES := tests/native/fuzz_program.cc $(wildcard src/program/*.cc src/reference/*.cc) \
	src/support/checksum.cc src/support/parallel.cc

.PHONY: demo test test-relax test-relay test-arm lint format fuzz

demo: $(VENV)/installed-demo
	$(BIN)/tvm-cudnn-int8 demo

test:
	$(MAKE) -j2 $(TOOLS) $(RELAY_VENV)/installed
	$(MAKE) -j1 --keep-going test-relax test-relay

test-relax: $(TOOLS)
	$(BIN)/python $(PYTEST)

test-relay: $(TOOLS) $(RELAY_VENV)/installed
	$(RELAY_VENV)/bin/python $(PYTEST) tests/relay

# Needs qemu-user, g++-aarch64-linux-gnu, and CMAKE_ARGS=-DALSO_FOR_AARCH64=ON at the install.
test-arm: $(TOOLS) build/aarch64-tvm
	$(BIN)/python -m pytest tests/api/test_arm.py --arm-tvm build/aarch64-tvm

build/aarch64-tvm: | $(TOOLS)
	$(BIN)/pip install --quiet --no-deps --target $@ --platform manylinux_2_28_aarch64 \
		--platform manylinux2014_aarch64 'apache-tvm>=0.27.0.post1,<0.28' apache-tvm-ffi

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python cmake/check_includes.py
	@echo clang-format --dry-run --Werror src tests/native examples
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_FILES)

format: $(TOOLS)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_FILES)

# Needs clang with its sanitizer runtimes.
fuzz: build/fuzz/fuzzer
	mkdir -p build/fuzz/corpus
	cp tests/fixtures/program_*.bin build/fuzz/corpus
	$< -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=build/fuzz/ -print_final_stats=1 \
		build/fuzz/corpus >build/fuzz/log 2>&1 || { tail -60 build/fuzz/log; false; }
	@tail -6 build/fuzz/log

build/fuzz/fuzzer: $(FUZZED_FILES) $(wildcard src/*/*.h) | $(TOOLS)
	mkdir -p $(@D)
	clang++ -std=c++17 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Isrc \
		-isystem $(shell echo $(VENV)/lib/python*/site-packages/nlohmann_json/include) $(FUZZED_FILES) -o $@

# Editable, so only a change to the C++ or CUDA side needs this again.
$(VENV)/installed-%: $(PACKAGE_FILES)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$(CUDA),$*]' $(if $(findstring torch,$*),torch==2.13.0)
	touch $@ $(VENV)/installed-demo

# It borrows the package, with its built runtime, and NVIDIA's wheels from the first environment.
$(RELAY_VENV)/installed: tests/relay/requirements.txt
	test -x $(RELAY_VENV)/bin/pip || $(PYTHON) -m venv $(RELAY_VENV)
	$(RELAY_VENV)/bin/pip install --quiet --no-deps --require-hashes -r $<
	$(RELAY_VENV)/bin/pip install --quiet xtc-tvm-python-bindings tensorflow-cpu \
		onnx onnx-ir onnxruntime pillow rich pytest pytest-xdist
	site=$$(cd $(RELAY_VENV) && echo lib/python*/site-packages) && \
		echo "$(CURDIR)/python" >"$(RELAY_VENV)/$$site/tvm_cudnn_int8.pth" && \
		ln -sfn "$(abspath $(VENV))/$$site/nvidia" "$(RELAY_VENV)/$$site/nvidia"
	touch $@
