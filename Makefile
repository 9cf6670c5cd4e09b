PYTHON ?= python3
BIN := .venv/bin

ON_THIS_HOST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --ignore tests/cluster
ON_HOSTS := tests/cluster/isolated $(BIN)/pytest
FAULTS := tests/cluster/test_faults.py tests/cluster/test_nodes.py tests/cluster/test_access.py

.PHONY: setup demo test-quick test test-cluster soak check-hardware figures lint

setup: .venv/.kenlm

.venv/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

# KenLM checks our ARPA files. pip builds it with a C++ compiler, so the demo does not wait for it.
# pyctcdecode pins a NumPy below ours, and works with ours.
.venv/.kenlm: .venv/.installed
	$(BIN)/pip install --quiet kenlm==0.3.0
	$(BIN)/pip install --quiet --no-deps pyctcdecode==0.5.0
	touch $@

demo: .venv/.installed
	$(BIN)/distlm demo

test-quick: setup
	$(ON_THIS_HOST) -m "not slow and not cluster"

test: setup
	$(ON_THIS_HOST) -m "not cluster"

test-cluster: setup
	$(ON_THIS_HOST) -m cluster
	$(MAKE) --jobs 2 --keep-going test-faults test-services

# Each half has a network of its own, and spends about half of its time waiting.
.PHONY: test-faults test-services
test-faults: setup
	$(ON_HOSTS) --quiet --durations 5 $(FAULTS)

test-services: setup
	$(ON_HOSTS) --quiet --durations 5 tests/cluster $(FAULTS:%=--ignore %)

soak: setup
	$(ON_HOSTS) --capture no tests/cluster/soak.py

# This installs nothing, so that it also runs in an environment that has torch for the machine's GPU.
check-hardware:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m pytest --quiet --capture no \
		-m "gpu and not cluster or hardware" tests/step/test_*.py tests/step/hardware.py

# docs/performance.md says what this needs. The same command goes on after a stop.
figures: setup
	$(BIN)/pytest --exitfirst --capture no tests/figures/of_*.py
	$(ON_HOSTS) --exitfirst --capture no tests/cluster/figures.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
