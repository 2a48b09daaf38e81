PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEV_INSTALLED := .venv/.dev-installed

.PHONY: demo test test-install test-llm test-sweep lint reference

demo: $(INSTALLED)
	$(BIN)/ruleagent demo

test: $(DEV_INSTALLED)
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-install: $(DEV_INSTALLED)
	$(BIN)/pytest -q -m install

test-llm: $(DEV_INSTALLED)
	$(BIN)/pytest -q -m real_model

test-sweep: $(DEV_INSTALLED)
	$(BIN)/pytest -q -m sweep

lint: $(DEV_INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(DEV_INSTALLED)
	$(BIN)/python docs/make_reference.py

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

$(DEV_INSTALLED): $(INSTALLED)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
