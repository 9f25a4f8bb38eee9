PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
SUBPACKAGES = collators losses metrics models tasks trainers
# One thread a worker: the test models are too small to gain from more.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest

.PHONY: test lint types

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

test: $(VENV)/installed
	$(PYTEST) -n 2

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy can't follow setup.cfg's package_dir, so it reads a copy laid out as the installed package.
types: $(VENV)/installed
	rm -rf build/typed && mkdir -p build/typed
	cp -Rp package build/typed/trainersmith
	cp -Rp $(SUBPACKAGES) build/typed/trainersmith/
	MYPYPATH=build/typed $(BIN)/mypy -p trainersmith
