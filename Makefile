PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as a version of JAX.
PINS ?=
BIN := $(VENV)/bin
# adelie needs an older NumPy than JAX does.
ADELIE_VENV ?= .venv-adelie

.PHONY: demo test lint notebooks race scale accelerator soak limits

demo: $(VENV)/installed
	$(BIN)/python notebooks/quickstart.py

test: $(VENV)/installed
	$(BIN)/python -m pytest -q -n auto --dist worksteal

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/installed
	for notebook in $(filter-out %/quickstart.py,$(wildcard notebooks/*.py)); do $(BIN)/python $$notebook || exit; done

race: $(VENV)/installed $(ADELIE_VENV)/installed
	ADELIE_PYTHON=$(ADELIE_VENV)/bin/python $(BIN)/python benchmarks/race.py

scale accelerator soak limits: $(VENV)/installed
	$(BIN)/python benchmarks/$@.py

$(ADELIE_VENV)/installed:
	$(PYTHON) -m venv $(ADELIE_VENV)
	$(ADELIE_VENV)/bin/python -m pip install --quiet adelie
	touch $@

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]' $(PINS)
	touch $@
