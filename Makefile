# Every target sets up what it needs in .venv. docs/install.md describes them.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 16 --dist worksteal
NATIVE := $(wildcard ffi/*.cc ffi/*/*)

GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU' | grep -v '^0')
NVCC := $(shell command -v $${CUDACXX:-nvcc} || command -v $${CUDA_HOME:-/usr/local/cuda}/bin/nvcc)
JAX_OPS_NVCC ?= $(if $(NVCC),auto,$(if $(GPU),wheels,none))
FULL_BUILD := .venv/built-$(JAX_OPS_NVCC)
# The CUDA kernels take minutes to compile. Without a GPU, only the tests have a use for them.
# One build replaces the other, so goals that are made together must agree.
WANTS_FULL := $(GPU)$(wildcard $(FULL_BUILD))$(filter build test test-gpu sanitize bench,$(MAKECMDGOALS))
ANY_BUILD := $(if $(WANTS_FULL),$(FULL_BUILD),.venv/built-none)

# The tests run a process for each core, and the threads of NumPy's oracles would fight over them.
test test-gpu sanitize: export OPENBLAS_NUM_THREADS = 1

.PHONY: build demo test test-gpu sanitize test-install lint format bench clean

build: $(FULL_BUILD)

demo: $(ANY_BUILD)
	$(BIN)/python examples/demo.py

test: $(FULL_BUILD)
	$(PYTEST) $(ARGS)

test-gpu: $(FULL_BUILD)
	$(PYTEST) --require-gpu $(ARGS)

sanitize: $(FULL_BUILD)
	tests/sanitize.sh $(BIN)/python $(ARGS)

test-install: .venv/created
	$(PIP) build
	tests/install.sh $(BIN)/python

lint: $(ANY_BUILD)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE) && echo "clang-format finds nothing to change"

format: $(ANY_BUILD)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(NATIVE)

bench: $(FULL_BUILD) .venv/peers
	rm -f build/results.jsonl
	-$(BIN)/python -m benchmarks --output build/results.jsonl $(ARGS)
	$(BIN)/python -m benchmarks.compare build/results.jsonl

clean:
	rm -rf .venv build dist

.venv/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jax_ops needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
	@touch $@

# Writes the list at one place in pyproject.toml, as a requirements file.
requirements = $(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))$(1), sep="\n")'

.venv/build-tools: .venv/created pyproject.toml
	$(call requirements,["build-system"]["requires"]) > $@.txt
	$(PIP) -r $@.txt
	@touch $@

.venv/peers: .venv/created pyproject.toml
	$(call requirements,["project"]["optional-dependencies"]["bench"]) > $@.txt
	$(PIP) -r $@.txt
	@touch $@

# Not isolated, so that a change to one kernel recompiles one file. The backend says what else it needs here.
.venv/built-%: override export JAX_OPS_NVCC = $*
.venv/built-%: .venv/build-tools CMakeLists.txt $(wildcard cmake/*) $(NATIVE)
	@rm -f .venv/built-*
	$(BIN)/python -c 'import scikit_build_core.build as b; print(*b.get_requires_for_build_editable(), sep="\n")' > .venv/backend.txt
	$(PIP) wheel -r .venv/backend.txt
	@echo "Compiling the kernels. The first time, this takes some minutes."
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --editable '.[dev$(if $(GPU),$(comma)cuda)]'
	$(BIN)/jax-ops info
	@touch $@

comma := ,
