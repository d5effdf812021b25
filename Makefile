PYTHON ?= python3
# The release that Nybble is tested with. Any from 2.10 should do.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# Python compiles and keeps what it imports, which is far less than pip would compile.
PIP := $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# The kernels compile while the packages arrive, and while the linters run.
AT_ONCE := --no-print-directory -j 3
# The Ascend tests read the operators' schemas from the vendor's wheel. It is unpacked aside, and not installed.
VENDOR := .venv/torch-npu
# So are AutoAWQ and AutoGPTQ, whose packers check our readers. They need an older transformers.
PACKERS := .venv/packers
# So are bitsandbytes and AutoRound, which quantize tiny models in a process of their own.
QUANTIZERS := .venv/quantizers
# So is the oldest Triton that we allow. The slow tests compile with it too, since later ones hide a race on Hopper.
OLDEST_TRITON := .venv/triton-3.6
# Idle PyTorch threads spin by default, and would take the cores from the other worker.
# A worker that runs out of tests takes some of the other one's.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 2 --dist worksteal

CSRC := $(shell find csrc -type f)
TOOLS := build/tools
CONFIGURE = $(TOOLS)/bin/cmake -S . -B $(@D) -G Ninja -DCMAKE_MAKE_PROGRAM=$(abspath $(TOOLS))/bin/ninja \
	-Dnanobind_DIR="$$($(TOOLS)/bin/python -m nanobind --cmake_dir)"

ARM := build/arm
ARM_HEADERS = $(abspath $(ARM))/root/usr/include
# Between them, these reach every kernel. The longer cases of attention take minutes under emulation.
ARM_TESTS ?= $(patsubst %,tests/backends/test_%.py,arm random_shapes)

SANITIZED := build/sanitized
# Only the kernels that this processor can run are built.
SANITIZED_MODULES = _avx2 _avx_vnni $(if $(shell grep -m1 -ow avx512vl /proc/cpuinfo),_avx512 _avx512_vnni)
# Python is not built with the sanitizers, so their runtime is loaded first, with the C++ one whose throws it follows.
# An abort makes pytest name the test. Python never frees all that it has.
SANITIZERS = LD_PRELOAD="$(shell $(CXX) -print-file-name=libasan.so) $(shell $(CXX) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=abort_on_error=1:detect_leaks=0 UBSAN_OPTIONS=abort_on_error=1:print_stacktrace=1

DEFAULT_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
MODEL ?= $(DEFAULT_MODEL)
# Four bits hurt so small a model. Any other model runs as it is stored.
MODEL_FLAGS := $(if $(filter $(DEFAULT_MODEL),$(MODEL)),--quantization int8)

.PHONY: install ready serve lint models clean
.PHONY: test test-slow test-sanitized test-arm test-architectures test-quantized soak bench bench-cuda

# For use without make, where Python may be told to keep no byte code. Some packages ship files that do not compile.
install: ready
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true

serve:
	@$(MAKE) $(AT_ONCE) --silent .venv/kernels .venv/packages
	$(BIN)/nybble serve "$(MODEL)" $(MODEL_FLAGS) $(FLAGS)

ready:
	@$(MAKE) $(AT_ONCE) --silent .venv/kernels .venv/tools

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CSRC) benchmarks/*.cpp tests/support/*.c* tests/support/*/*.c
	$(BIN)/mypy
	PYTHONPATH=src $(BIN)/lint-imports

# The slow tests would fetch them too, each when it needs one.
models: ready
	$(BIN)/python -m tests.support.hub

test:
	@$(MAKE) $(AT_ONCE) .venv/kernels lint $(VENDOR) $(PACKERS)
	$(PYTEST)

test-slow: ready $(VENDOR) $(QUANTIZERS) $(OLDEST_TRITON)
	$(PYTEST) -m slow -rP --durations 20

# Tests of the CPU kernels have an instruction set in their names. Those that measure memory would measure ASan's.
test-sanitized: ready $(SANITIZED)/build.ninja
	$(TOOLS)/bin/cmake --build $(SANITIZED) --target $(SANITIZED_MODULES)
	SANITIZED_KERNELS=$(SANITIZED) $(SANITIZERS) OMP_NUM_THREADS=1 \
		$(BIN)/pytest -q --capture=sys tests/backends -k "avx and not little_memory" $(FLAGS)

test-arm: ready $(ARM)/build.ninja
	$(TOOLS)/bin/cmake --build $(ARM)
	ARM_KERNELS=$(ARM) $(PYTEST) $(ARM_TESTS) -k "neon and not little_memory" $(FLAGS)

test-architectures: ready
	$(BIN)/python -m tests.support.architectures $(FLAGS)

test-quantized: ready
	$(BIN)/pytest -q -m quantized -rP $(FLAGS)

soak: ready
	$(BIN)/pytest -q -m soak -rP

bench: install
	$(BIN)/python -m benchmarks.peers $(FLAGS)

bench-cuda: ready
	$(BIN)/python -m benchmarks.cuda $(FLAGS)

clean:
	rm -rf .venv $(TOOLS) $(SANITIZED) $(ARM)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Nybble needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	@! uname -m | grep -qE 'x86_64|aarch64|arm64' || command -v $(firstword $(CXX)) > /dev/null || { echo "Nybble needs a C++ compiler. Install g++."; exit 1; }
	$(PYTHON) -m venv .venv

.venv/kernels: pyproject.toml CMakeLists.txt $(CSRC) | $(BIN)/pip
	@echo "Compiling the kernels takes a minute or two."
	$(PIP) --no-deps --editable .
	touch $@

# Asked for a project's dependencies, pip would build the project first. So they are listed for it, with the extras $1.
define install_dependencies
	@$(BIN)/python -c 'import sys, tomllib; project = tomllib.load(sys.stdin.buffer)["project"]; \
		print(*sum(map(project["optional-dependencies"].get, sys.argv[1:]), project["dependencies"]), sep="\n")' \
		$1 < pyproject.toml > $@.txt
	$(PIP) "$(TORCH)" --requirement $@.txt
	touch $@
endef

.venv/packages: pyproject.toml | $(BIN)/pip
	$(call install_dependencies,video heic)

.venv/tools: .venv/packages
	$(call install_dependencies,dev ray video heic)

UNPACK = $(PIP) --no-deps --only-binary :all: --target $@

$(VENDOR): | $(BIN)/pip
	$(UNPACK) --python-version 3.11 --platform manylinux_2_28_x86_64 torch-npu==2.13.0

$(PACKERS): | $(BIN)/pip
	$(UNPACK) --python-version 3.11 --platform manylinux2014_x86_64 autoawq==0.2.7.post3 auto-gptq==0.7.1

$(QUANTIZERS): | $(BIN)/pip
	$(UNPACK) bitsandbytes==0.51.0 auto-round==0.16.1 py-cpuinfo

$(OLDEST_TRITON): | $(BIN)/pip
	$(UNPACK) triton==$(@:.venv/triton-%=%).0

$(TOOLS)/bin/cmake: | $(BIN)/pip
	$(BIN)/python -m venv $(TOOLS)
	$(TOOLS)/bin/pip install --quiet cmake ninja "nanobind>=2.4"

$(SANITIZED)/build.ninja: | $(TOOLS)/bin/cmake
	$(CONFIGURE) -DNYBBLE_SANITIZE=ON -DCMAKE_CXX_COMPILER=$(CXX) -DPython_EXECUTABLE=$(abspath $(BIN))/python

$(ARM)/python:
	tests/support/arm/prepare.sh $(ARM)

$(ARM)/build.ninja: | $(TOOLS)/bin/cmake $(ARM)/python
	$(CONFIGURE) -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-idirafter $(ARM_HEADERS)" \
		-DPython_EXECUTABLE=$(abspath $(ARM))/python -DPython_INCLUDE_DIR=$$(echo $(ARM_HEADERS)/python3.*)
