PYTHON ?= python3
BIN := .venv/bin

ON_THIS_HOST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --ignore tests/cluster
ON_HOSTS := tests/cluster/isolated $(BIN)/pytest

.PHONY: setup demo test-quick test test-cluster soak check-hardware bench-scaling bench-cluster bench-prepare bench-ngram bench-score bench-filter bench-extensions lint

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
	$(ON_HOSTS) --durations 5 tests/cluster

soak: setup
	$(ON_HOSTS) --capture no tests/cluster/soak.py

# This installs nothing, so that it also runs in an environment that has torch for the machine's GPU.
check-hardware:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m pytest --quiet --capture no \
		-m "gpu and not cluster or hardware" tests/step/test_*.py tests/step/hardware.py

bench-scaling: setup
	$(ON_HOSTS) --capture no tests/cluster/scaling.py

bench-cluster: setup
	$(ON_HOSTS) --capture no tests/cluster/benchmarks.py

bench-prepare: setup
	$(BIN)/pytest --capture no tests/data/preparation/benchmarks.py

bench-ngram: setup
	$(BIN)/pytest --capture no tests/ngram/benchmarks.py

bench-score: setup
	$(BIN)/pytest --capture no tests/scoring/benchmarks.py

bench-filter: setup
	$(BIN)/pytest --capture no tests/tools/filter_benchmarks.py tests/tools/selection_benchmarks.py

bench-extensions: setup
	$(BIN)/pytest --capture no tests/studies/benchmarks.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
