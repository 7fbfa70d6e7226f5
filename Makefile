PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
BIN := .venv/bin

.PHONY: verify test test-oldest lint

verify: .venv/installed
	$(BIN)/lpk verify

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

test-oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -q -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt
	$(BIN)/pip install -q --no-deps -e .
	touch $@

.venv-oldest/installed: pyproject.toml requirements-oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install -q -r requirements-oldest.txt -e .
	touch $@
