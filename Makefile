# Every target does its own set-up. `make PYTHON=/path/to/python ...` chooses the
# interpreter that a new .venv is made from.

PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: help setup test quick coverage programs lint docs demo bench notebooks check-install pins test-oldest

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | \
		awk -F '|' '{ printf "make %-14s %s\n", $$1, $$2 }'

setup: .venv/.installed  ## Create .venv, with pinned versions and TFF

test: setup  ## Run the tests
	$(BIN)/python -m pytest -n 2 --dist loadfile

quick: setup  ## Run the tests that are not marked slow, in about a minute
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow"

coverage: setup  ## Run the tests, and list the lines that they miss
	$(BIN)/python -m pytest -n 2 --dist loadfile --cov

programs: setup  ## Compare 3,000 generated TFF programs across the runtimes
	$(BIN)/python -m tests.programs --programs 3000

docs: .venv-docs/.installed  ## Build the manual; open site/index.html
	.venv-docs/bin/mkdocs build --strict

lint: setup  ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: setup  ## Train on handwritten digits and plot the run; replaces runs/demo
	rm -rf runs/demo
	$(BIN)/tff-secagg train --out runs/demo
	$(BIN)/tff-secagg plot runs/demo --out runs/demo/plot.png

bench: setup  ## Run the benchmarks
	$(BIN)/python -m benchmarks

notebooks: .venv/.jupyterlab  ## Open the notebooks in JupyterLab
	$(BIN)/jupyter lab notebooks

check-install:  ## Install as users do, into new environments, and train (slow)
	for way in wheel git uv hosted; do PYTHON=$(PYTHON) scripts/check-install $$way || exit; done

test-oldest:  ## Run the tests on the oldest versions that setup.cfg allows (needs uv)
	uv venv --quiet --clear --seed --python 3.10 .venv-oldest
	uv pip install --quiet --python .venv-oldest --compile-bytecode \
		--resolution lowest-direct --editable '.[dev]'
	.venv-oldest/bin/tff-secagg setup
	.venv-oldest/bin/python -m pytest -n 2 --dist loadfile

pins:  ## Bring the pinned versions up to date with their sources (needs uv)
	uv pip compile --quiet setup.cfg --extra dev --extra notebooks --universal \
		--python-version 3.10 --no-annotate --custom-compile-command "make pins" \
		--output-file constraints.txt
	uv pip compile --quiet mkdocs/requirements.in --universal \
		--python-version 3.10 --no-annotate --custom-compile-command "make pins" \
		--output-file mkdocs/requirements.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10))' || \
		{ echo "This needs Python 3.10 or newer: make PYTHON=/path/to/python" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/.installed: setup.cfg constraints.txt | $(BIN)/pip
	@echo "Installing into .venv; the first time, this takes a few minutes."
	$(PIP_INSTALL) --no-warn-conflicts --editable '.[dev]'
	$(BIN)/tff-secagg setup
	@touch $@

.venv/.jupyterlab: .venv/.installed
	$(PIP_INSTALL) --no-warn-conflicts --editable '.[notebooks]'
	@touch $@

# The manual is built from the source alone, so this needs no TensorFlow.
.venv-docs/.installed: mkdocs/requirements.txt
	$(PYTHON) -m venv --clear .venv-docs
	.venv-docs/bin/python -m pip install --quiet --requirement $<
	@touch $@
