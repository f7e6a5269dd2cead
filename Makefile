PYTHON ?= python$(shell cat .python-version)
# Stages call `python`, so the environment must lead the search path.
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: all test test-slow lint text grid results bench

all: .venv/installed
	.venv/bin/dvc repro

test: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -n auto --dist loadfile

# Whole DVC pipelines, kills, the experiment queue, remotes, several processes, and a run with the real language model.
test-slow: .venv/installed
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -n auto --dist loadfile -m "slow or download"

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# The sentence encoder, for a `description` column without a language model.
text: .venv/installed
	.venv/bin/pip install -c constraints.txt -e ".[text]"

# Small tasks on cached features, beside zero-shot and a linear probe: make grid DATA=folder
grid: .venv/installed
	.venv/bin/python -m benchmarks.grid "$(DATA)/features"

# Rewrites the tables of docs/accuracy.md: make results DATA=folder
results: text grid
	.venv/bin/python -m benchmarks.names "$(DATA)"
	.venv/bin/python -m benchmarks.attributes "$(DATA)"
	.venv/bin/python -m benchmarks.report "$(DATA)"
	.venv/bin/python -m benchmarks.learning "$(DATA)"

# Us beside the peers: make bench DATA=folder, or some rows of it with ROWS="extraction training"
bench: .venv/installed .benchmarks/peers/installed
	.venv/bin/python -m benchmarks.speed "$(DATA)" $(ROWS)

# These peers need an older numpy, so only their own processes have this directory on the path.
.benchmarks/peers/installed: benchmarks/requirements.txt .venv/installed
	rm -rf $(@D)
	.venv/bin/pip install --no-warn-conflicts --target $(@D) -r $<
	touch $@

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install -c constraints.txt -e ".[dev]"
	touch $@
