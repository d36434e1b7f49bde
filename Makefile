PYTHON ?= python3
BIN := .venv/bin
READY := .venv/installed

.PHONY: setup demo test lint faults simulation bench

setup: $(READY)

demo: $(READY)
	$(BIN)/streamer demo

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m faults

simulation: $(READY)
	$(BIN)/python -m tests.simulation

bench: $(READY)
	$(BIN)/pip install --quiet -c constraints.txt -e ".[bench]"

.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e ".[test]"
	touch $@
