PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
SUBPACKAGES = collators losses metrics models tasks trainers
# One thread a worker: the test models are too small to gain from more.
PYTEST = OMP_NUM_THREADS=1 $(BIN)/pytest

.PHONY: test test-engines lint types

$(VENV)/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

test: $(VENV)/installed
	$(PYTEST) -n 2 --dist loadgroup

# DeepSpeed slows every import of accelerate, so it gets an environment of its own that also sees the first.
$(VENV)-engines/installed: $(VENV)/installed
	$(PYTHON) -m venv $(VENV)-engines
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(VENV)-engines/bin/python -c 'import site; print(site.getsitepackages()[0])')/shared.pth"
	DS_ACCELERATOR=cpu $(VENV)-engines/bin/pip install --quiet -c constraints.txt deepspeed ninja
	touch $@

test-engines: $(VENV)-engines/installed
	OMP_NUM_THREADS=1 DS_ACCELERATOR=cpu $(VENV)-engines/bin/python -m pytest -m engines

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy can't follow setup.cfg's package_dir, so it reads a copy laid out as the installed package.
types: $(VENV)/installed
	rm -rf build/typed && mkdir -p build/typed
	cp -Rp package build/typed/trainersmith
	cp -Rp $(SUBPACKAGES) build/typed/trainersmith/
	MYPYPATH=build/typed $(BIN)/mypy -p trainersmith
