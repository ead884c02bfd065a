PYTHON ?= python3
VENV ?= .venv
# --save also stores each notebook's outputs
TEST_FLAGS ?=
export PATH := $(abspath $(VENV))/bin:$(PATH)
# The notebook's links start in nbs/, and the README's one folder up
README = jupyter nbconvert --log-level ERROR --to markdown --stdout nbs/index.ipynb \
	| sed -E 's,\]\((tutorials|reference)/,](nbs/\1/,g'
OLDEST = $(shell sed -n '/^requirements/,/^serve_requirements/p' settings.ini | grep -oE '[a-z_-]+>=[0-9.]+' | sed 's/>=/==/')

.PHONY: demo test test-tutorials test-oldest lint export check-export site gpu-check browser-check

demo: $(VENV)/installed
	fsdpqlora demo

test: check-export
	nbdev_test --n-workers 2 --timing --skip-folder-re '^[_.]|^tutorials$$' $(TEST_FLAGS)

# Apart from the tests, since each trains a real model
test-tutorials: $(VENV)/installed
	nbdev_test --n-workers 2 nbs/tutorials

# The lower bounds of settings.ini, in an environment of their own
test-oldest: export PATH := $(abspath $(VENV)-oldest)/bin:$(PATH)
test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	DISABLE_CUDA=1 $(VENV)-oldest/bin/pip install --quiet $(OLDEST) -e '.[dev]'
	nbdev-test --n-workers 2

lint: $(VENV)/installed
	ruff check .
	ruff format --check .
	mypy

export: $(VENV)/installed
	nbdev-export
	$(README) > README.md

# Exports a copy, so that a stale package is reported and not silently repaired.
check-export: $(VENV)/installed
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -r nbs pyproject.toml "$$copy" \
		&& (cd "$$copy" && nbdev-export && $(README) > README.md) \
		&& diff -r -x __pycache__ fsdpqlora "$$copy/fsdpqlora" && diff README.md "$$copy/README.md" \
		|| { echo "The package or the README is out of date. Run: make export"; exit 1; }

# Needs Quarto. nbs/ has links to docs/ and CONTRIBUTING.md, which make them pages.
site: $(VENV)/installed
	nbdev-docs --symlinks

gpu-check: $(VENV)/installed
	python benchmarks/gpu_check.py

# Needs Chromium on the PATH, or `playwright install chromium`
browser-check: $(VENV)/installed
	pip install --quiet -c constraints.txt jupyterlab playwright
	python benchmarks/browser_check.py

# DISABLE_CUDA keeps hqq from compiling kernels that we do not use. pip would make bytecode on one core; compileall
# uses them all, and may fail on a file for another Python, as pip allows.
$(VENV)/installed: settings.ini constraints.txt
	$(PYTHON) -m venv $(VENV)
	DISABLE_CUDA=1 $(VENV)/bin/pip install --quiet --no-compile -c constraints.txt -e '.[dev]'
	$(VENV)/bin/python -W ignore -m compileall -qq -j 0 $(VENV)/lib fsdpqlora || true
	ln -sf nbdev-test $(VENV)/bin/nbdev_test
	touch $@
