PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check options

demo: .venv/installed
	$(BIN)/volnet demo

test: .venv/installed-dev
	$(BIN)/pytest -q -ra -n auto --maxprocesses 4

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e ".[all]"
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@ .venv/installed

options: .venv/installed
	$(BIN)/python docs/write_options.py
