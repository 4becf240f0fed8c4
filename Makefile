PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCE := protocol agent coordinator client deploy

.PHONY: setup demo test test-all lint bench chaos simulate clean

setup: $(VENV)/.ready
	@$(BIN)/python -m compileall -q $(SOURCE)

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	@touch $@

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/pytest -q -n 3 --dist loadfile

# Needs root and the programs that .ci/run installs.
test-all: test
	$(BIN)/python -m pip install --quiet --editable '.[workflows]'
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'root or vm or peer or slow'

lint: setup
	$(BIN)/python -m pip install --quiet --editable '.[lint]'
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/pyright --pythonpath $(BIN)/python

# Timed from an ordinary install, as users have it. The peers need root, for their namespaces.
bench:
	$(PYTHON) -m venv $(VENV)-bench
	$(VENV)-bench/bin/python -m pip install --quiet '.[bench]'
	$(VENV)-bench/bin/python -m bench.compare $(ARGS)

chaos: setup
	$(BIN)/python -m tests.chaos $(ARGS)

simulate: setup
	$(BIN)/python -m tests.sim.cluster $(ARGS)

clean:
	rm -rf $(VENV) $(VENV)-bench build dist *.egg-info
