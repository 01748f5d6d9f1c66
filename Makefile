PYTHON ?= python3
# The release that the tests and the published figures use. Any from 2.11 on will do: make TORCH=torch
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo test lint benchmarks

demo: .venv/.product
	$(BIN)/defeater demo

# Two processes of one thread each: the test models are too small to keep two threads busy.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/.peers
	$(BIN)/python -m benchmarks

.venv/.product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

.venv/.dev .venv/.peers: .venv/.%: .venv/.product
	$(BIN)/pip install -q $(TORCH) -e ".[$*]"
	touch $@
