# Every target does its own set-up. `make PYTHON=/path/to/python ...` chooses the
# interpreter that a new .venv is made from.

BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: help setup test lint demo bench notebooks check-install pins

help:
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1|\2/p' Makefile | \
		awk -F '|' '{ printf "make %-14s %s\n", $$1, $$2 }'

setup: .venv/.installed  ## Create .venv, with pinned versions and TFF

test: setup  ## Run the tests
	$(BIN)/python -m pytest -n 2 --dist loadfile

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

check-install:  ## Train from a wheel and from a git URL, in new environments (slow)
	scripts/check-install wheel
	scripts/check-install git

pins:  ## Bring constraints.txt in line with setup.cfg (needs uv)
	uv pip compile --quiet setup.cfg --extra dev --extra notebooks --universal \
		--python-version 3.10 --no-annotate --custom-compile-command "make pins" \
		--output-file constraints.txt

$(BIN)/pip:
	python=$$(scripts/find-python) && "$$python" -m venv --clear .venv

.venv/.installed: setup.cfg constraints.txt | $(BIN)/pip
	@echo "Installing into .venv; the first time, this takes a few minutes."
	$(PIP_INSTALL) --no-warn-conflicts --editable '.[dev]'
	$(BIN)/tff-secagg setup
	@touch $@

.venv/.jupyterlab: .venv/.installed
	$(PIP_INSTALL) --no-warn-conflicts --editable '.[notebooks]'
	@touch $@
