PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test setup lint

demo: .venv/core
	$(BIN)/potluck demo

test: .venv/all
	$(BIN)/pytest --numprocesses auto --dist worksteal

setup: .venv/all

lint: .venv/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

# PyTorch goes first and alone, so that no other package picks its build.
.venv/core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

.venv/all: .venv/core
	$(INSTALL) --editable '.[all,dev]'
	touch $@
