PYTHON ?= python3
# The release that Nybble is tested with. Any from 2.10 should do.
TORCH ?= torch==2.13.0
BIN := .venv/bin
# The Ascend tests read the operators' schemas from the vendor's wheel. It is unpacked aside, and not installed.
VENDOR := .venv/torch-npu
# Idle PyTorch threads spin by default, and would take the cores from the other worker.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 2

DEFAULT_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
MODEL ?= $(DEFAULT_MODEL)
# Four bits hurt so small a model. Any other model runs as it is stored.
MODEL_FLAGS := $(if $(filter $(DEFAULT_MODEL),$(MODEL)),--quantization int8)

.PHONY: install serve lint test test-slow soak bench-cuda clean

install: .venv/installed

serve: install
	$(BIN)/nybble serve "$(MODEL)" $(MODEL_FLAGS) $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror csrc/* tests/support/*.c tests/support/*/*.c
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint $(VENDOR)
	$(PYTEST)

test-slow: install $(VENDOR)
	$(PYTEST) -m slow -rP

soak: install
	$(BIN)/pytest -q -m soak -rP

bench-cuda: install
	$(BIN)/python -m benchmarks.cuda $(FLAGS)

clean:
	rm -rf .venv

.venv/installed: pyproject.toml CMakeLists.txt $(wildcard csrc/*)
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Nybble needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	@[ "$$(uname -m)" != x86_64 ] || command -v $(firstword $(CXX)) > /dev/null || { echo "Nybble needs a C++ compiler. Install g++."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	@echo "Compiling the kernels takes a minute or two."
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(VENDOR): | install
	$(BIN)/pip install --quiet --no-deps --no-compile --only-binary :all: --python-version 3.11 \
		--platform manylinux_2_28_x86_64 --target $@ torch-npu==2.13.0
