PYTHON ?= python3
BIN := .venv/bin
# The tests mostly wait for processes, so more of them run at once than there are cores.
JOBS ?= 4
PYTEST := $(BIN)/python -m pytest -n $(JOBS) --dist worksteal

.PHONY: demo demo-faults test test-examples test-clusters faults chaos surface bench lint

demo: .venv/installed
	cd examples/tiny-gpt && PATH="$(CURDIR)/$(BIN):$$PATH" trainctl run

demo-faults: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" python examples/tiny-gpt/with_faults.py

test: .venv/installed
	$(PYTEST) -m "not cluster and not examples and not matrix"

test-examples: .venv/installed
	tests/kit/make-examples-venv
	$(PYTEST) -m examples

# A test's limit includes its wait for a turn at the lab's nodes.
test-clusters: .venv/installed
	tests/kit/install-programs
	tests/kit/make-examples-venv
	tests/lab/with-labs $(PYTEST) --timeout 900 -m "cluster and not matrix"

faults: .venv/installed
	tests/lab/with-labs $(PYTEST) tests/faults

# CASES replays cases by their seeds, and ON keeps to some schedulers.
SEED ?= 1
FAULTS ?= 100
AT_ONCE ?= 8
chaos: .venv/installed
	PYTHONPATH=tests tests/lab/with-labs $(BIN)/python -m faults.chaos \
		--seed $(SEED) --faults $(FAULTS) --at-once $(AT_ONCE) --on $(ON) --cases $(CASES)

surface: .venv/installed
	PYTHONPATH=tests $(BIN)/python -m kit.surface $(NAMES)

bench: .venv/installed .venv-peers/installed
	tests/kit/make-examples-venv
	tests/lab/with-labs $(BIN)/python benchmarks/run_all.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/peers.txt
	touch $@
