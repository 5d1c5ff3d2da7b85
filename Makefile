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

.PHONY: test pytest lint types demo setup

# Pyright uses one core, so it runs beside the tests.
test: lint
	$(MAKE) --no-print-directory -j2 types pytest

# Idle OpenMP threads spin by default, which starves the other worker on a small machine.
pytest: setup
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n 2 --dist worksteal --timeout 600 $(PYTEST_ARGS)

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
