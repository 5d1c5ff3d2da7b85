# VENV=DIR uses another environment; PYTHON=PROGRAM chooses the interpreter that creates it.
VENV ?= .venv
PYTHON ?= $(shell for python in python3 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))' \
	2>/dev/null && echo $$python && break; done)
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# It asks for FBGEMM's CUDA build, which would overwrite the CPU one of requirements-dev.txt.
TORCHREC := torchrec==1.8.0

# ONNX Runtime otherwise reports to its makers.
export ORT_DISABLE_TELEMETRY ?= 1

# The install compiles nothing, and the tests start many processes that import the same libraries.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test quick pytest lint types demo setup

# Pyright uses one core, so it runs beside the tests.
test: lint
	$(MAKE) --no-print-directory -j2 types pytest

quick: lint
	$(MAKE) --no-print-directory pytest PYTEST_ARGS="@tests/quick.txt $(PYTEST_ARGS)"

# A worker gets one core. Threads that wait for each other, or spin, would starve the other worker.
pytest: setup
	OMP_NUM_THREADS=1 ORT_INTRA_OP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE \
		$(BIN)/python -m pytest -n 2 --dist worksteal --timeout 600 $(PYTEST_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo

types: setup
	PYRIGHT_PYTHON_IGNORE_WARNINGS=1 $(BIN)/pyright --pythonpath $(BIN)/python

demo: setup
	$(BIN)/python examples/demo.py

setup: $(INSTALLED)

# An existing environment is brought up to date, never replaced.
$(INSTALLED): requirements-dev.txt pyproject.toml
	test -x $(BIN)/pip || $(or $(PYTHON),$(error Python 3.11 or 3.12 is needed; set PYTHON to one)) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile -r requirements-dev.txt -e .
	$(BIN)/python -m pip install --no-compile --no-deps $(TORCHREC)
	touch $@
