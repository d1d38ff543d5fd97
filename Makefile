PYTHON ?= python3
NEWEST_PYTHON ?= 3.14
PEERS ?= .peers
BIN := .venv/bin
UV := .venvs/uv/bin/uv --quiet
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# Without a GPU, Linux gets PyTorch's CPU build, which is gigabytes smaller than PyPI's.
GPU ?= $(shell command -v nvidia-smi)
CPU_BUILDS := https://download.pytorch.org/whl/cpu
# The tests start many interpreters, and without bytecode each would compile the source again.
PYTEST = PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --dist worksteal

.PHONY: demo test test-slow test-all test-uncompiled test-sanitized test-gpu test-lowest test-newest setup lint docs package bench

demo: .venv/core
	$(BIN)/potluck demo

test: .venv/all
	$(PYTEST) -m 'not slow'

test-slow: .venv/all
	$(PYTEST) -m slow

test-all: test test-slow

# Runs the tests of the extension's callers as if it had not been built.
test-uncompiled: .venv/all
	POTLUCK_KERNELS=off $(PYTEST) -m 'not slow' tests/training/test_memory_layouts.py tests/trees

# Runs the extension's own tests under AddressSanitizer. It needs GCC, on Linux.
test-sanitized: .venv/all
	rm -rf build/sanitized && mkdir -p build/sanitized && cp -r src/potluck build/sanitized
	gcc -O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all -shared -fPIC \
		-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		src/potluck/kernels/*.c -o build/sanitized/potluck/kernels/_compiled.abi3.so
	PYTHONPATH=build/sanitized ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
		$(BIN)/pytest --capture=sys tests/kernels

# Checks training on this machine's GPU, and skips what the machine lacks. To use an environment of
# your own in place of .venv: make test-gpu GPU_PYTHON=python3
test-gpu: $(if $(GPU_PYTHON),,.venv/all)
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest tests/gpu --verbose --tb=long

# Runs the quick tests with every library that pyproject.toml names at its lower bound.
test-lowest: BIN := .venvs/lowest/bin
test-lowest: .venvs/uv
	$(UV) venv --clear --python $(PYTHON) .venvs/lowest
	grep -oE '"[a-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > .venvs/lowest/bounds.txt
	$(UV) pip install --python .venvs/lowest --constraint .venvs/lowest/bounds.txt --editable '.[all,dev]'
	$(PYTEST) -m 'not slow'

# Runs the quick tests with the newest libraries, on the newest Python that they all support.
test-newest: BIN := .venvs/newest/bin
test-newest: .venvs/uv
	$(UV) venv --clear --python $(NEWEST_PYTHON) .venvs/newest
	$(UV) pip install --python .venvs/newest --editable '.[all,dev]'
	$(PYTEST) -m 'not slow'

.venvs/uv:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet uv

setup: .venv/all

lint: .venv/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes docs/reference and the snapshots in tests/promises from the code.
docs: .venv/all
	PYTHONPATH=tests $(BIN)/python -m promises.generated

# Builds the sdist and the wheel into dist/, and tries them as a user would.
package:
	PYTHON=$(PYTHON) .ci/package

# Needs Linux and Fashion-MNIST: see docs/benchmarks.md. BENCH holds options of bench.py.
bench: .venv/all $(PEERS)/pfl/installed $(PEERS)/flower/installed
	benchmarks/isolated.sh $(BIN)/python benchmarks/bench.py --peers $(PEERS) $(BENCH)

$(PEERS)/pfl/installed: PEER := pfl[pytorch]==0.6.0
$(PEERS)/flower/installed: PEER := flwr[simulation]==1.42.0
$(PEERS)/%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0
	$(@D)/bin/python -m pip install --quiet torch==2.13.0 '$(PEER)'
	touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "Potluck needs Python 3.11 or later, and $(PYTHON) is not that."; \
		echo "Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12"; exit 1; } >&2
	$(PYTHON) -m venv .venv

# PyTorch goes first and alone, so that no other package picks its build.
.venv/core: pyproject.toml constraints.txt $(wildcard src/potluck/kernels/*.[ch]) | $(BIN)/python
ifeq ($(shell uname)$(GPU),Linux)
	$(INSTALL) torch==2.13.0 --no-deps --index-url $(CPU_BUILDS) --retries 0 --timeout 20 \
		|| echo "PyTorch's CPU build could not be fetched, so the larger one from PyPI is taken."
endif
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

.venv/all: .venv/core
	$(INSTALL) --editable '.[all,dev]'
	touch $@
