PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-slow bench

demo: $(VENV)/demo.installed
	$(BIN)/subpixel demo

bench: $(VENV)/bench.installed
	$(BIN)/subpixel bench

# Idle OpenMP threads that spin would take the cores from the other test processes.
test: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

test-slow: $(VENV)/test.installed
	$(BIN)/pytest -m slow

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/test.installed: pyproject.toml tests/constraints.txt tests/requirements-no-deps.txt | $(BIN)/python
	$(PIP) --editable '.[test]' --constraint tests/constraints.txt
	$(PIP) --no-deps --requirement tests/requirements-no-deps.txt
	touch $@

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[$*]'
	touch $@
