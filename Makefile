PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as a version of JAX.
PINS ?=
BIN := $(VENV)/bin

.PHONY: demo test lint notebooks race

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

race: $(VENV)/installed
	$(BIN)/python benchmarks/race.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]' $(PINS)
	touch $@
