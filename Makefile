PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
VENV ?= .venv
OLDEST_VENV ?= .venv-oldest
OLDEST_TRITON := 3.5.1
PINS := tests/constraints.txt
# These need most of the memory, so they run alone.
LARGE := tests/hardening/test_large.py
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
STAGE ?= build/wheel
DIST ?= dist
# More arguments of `subpixel compile` make a smaller wheel: make wheel KERNELS='roi_align --dtype float32'
carry = PYTHONPATH=$(STAGE)/src $(BIN)/python -m subpixel compile $(KERNELS) --output $(STAGE)/src/subpixel/cpu/compiled
# Idle threads of OpenMP and OpenBLAS that spin would take the cores from the other test processes.
# Files run in their own order: by default those with few tests come last, and they are the longest.
# Each process that the tests start should find the source's bytecode. Huge pages speed up PyTorch's tracing.
suite = OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 \
	PYTHONDONTWRITEBYTECODE= GLIBC_TUNABLES=glibc.malloc.hugetlb=1 \
	$(1)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

.PHONY: wheel gpu-report demo test types pytest test-slow test-oldest test-peers test-kernels bench docs

demo: $(VENV)/demo.installed
	$(BIN)/subpixel demo

bench: $(VENV)/bench.installed
	$(BIN)/subpixel bench

# This uses the PyTorch that is already installed for the GPU, and installs nothing.
gpu-report:
	PYTHONPATH="src:$$PYTHONPATH" $(PYTHON) -m subpixel check --device cuda --race --output gpu-report.txt

# The kernels go into a copy of the sources, so that no other build finds them.
wheel: $(VENV)/wheel.installed
	rm -rf $(STAGE) && mkdir -p $(STAGE)
	cp -R src pyproject.toml README.md LICENSE .gitignore $(STAGE)
	$(carry) --system linux --system windows --isa avx2 --isa avx512
	$(carry) --system linux --isa neon
	$(BIN)/python -m build --wheel --no-isolation --outdir $(DIST) $(STAGE)

docs: $(VENV)/docs.installed
	$(BIN)/sphinx-build --quiet --fail-on-warning docs build/docs

test: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --jobs=2 types pytest

types: $(VENV)/test.installed
	$(BIN)/mypy

pytest: $(VENV)/test.installed
	$(call suite,$(BIN))

test-slow: $(VENV)/test.installed
	$(call suite,$(BIN)) --dist=worksteal -m slow --ignore=$(LARGE)
	$(BIN)/pytest -m slow $(LARGE)
	$(PIP) --no-deps --upgrade --target build/oldest-triton triton==$(OLDEST_TRITON)
	PYTHONPATH=$(CURDIR)/build/oldest-triton $(BIN)/pytest tests/gpu/test_kernels_compile.py

test-oldest:
	@$(OLDEST_PYTHON) -c 'import sys; sys.exit(sys.version_info[:2] != (3, 10))' \
		|| { echo 'This needs Python 3.10: make test-oldest OLDEST_PYTHON=/path/to/python3.10' >&2; exit 1; }
	$(MAKE) PYTHON='$(OLDEST_PYTHON)' VENV=$(OLDEST_VENV) PINS=tests/constraints-oldest.txt $(OLDEST_VENV)/test.installed
	$(OLDEST_VENV)/bin/pytest -m slow tests/test_versions.py
	$(call suite,$(OLDEST_VENV)/bin)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# pip keeps only one core busy with the peers, so the others compile kernels that the tests will need.
$(VENV)/test.installed: pyproject.toml $(PINS) tests/requirements-no-deps.txt | $(BIN)/python
	$(PIP) --no-compile --editable . --constraint $(PINS)
	$(MAKE) --jobs=2 test-peers test-kernels
	touch $@

# The tests import only a small part of the peers, so Python compiles that when it is needed.
test-peers:
	$(PIP) --no-compile --editable '.[test]' --constraint $(PINS)
	$(PIP) --no-compile --no-deps --requirement tests/requirements-no-deps.txt

test-kernels:
	PYTHONPATH=src nice $(BIN)/python -m subpixel compile --dtype float64 > /dev/null
	PYTHONPATH=src nice $(BIN)/python -m subpixel compile --dtype float32 \
		deform_conv1d deform_conv2d deform_conv3d deform_aggregate deform_attention roi_align > /dev/null

$(VENV)/wheel.installed: pyproject.toml | $(BIN)/python
	$(PIP) --editable . build hatchling
	touch $@

$(VENV)/%.installed: pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[$*]' torchvision
	touch $@
