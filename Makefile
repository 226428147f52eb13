# Each target does its own set-up, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup demo test test-slow lint format

setup: $(READY)

$(READY): pyproject.toml requirements-dev.txt
	sh scripts/prerequisites.sh $(PYTHON)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

demo: $(READY)
	$(BIN)/p2psync demo $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

# Downloads a model, and installs the package into new environments.
test-slow: $(READY)
	$(BIN)/pytest -m slow --timeout 1800 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
