PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint sanitize gpu-check

demo: .venv/.run
	$(BIN)/fox-agent train FoxHedging-v0 --env-kwargs bars=demo
	$(BIN)/fox-agent train --demo

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

sanitize: .venv/.dev
	$(BIN)/pytest -q -n 2 -m sanitizer

# Installs nothing, so that it runs offline on whatever Python has torch and CuPy.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@ .venv/.run
