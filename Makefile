PYTHON ?= python3
VENV ?= .venv
# --save also stores each notebook's outputs
TEST_FLAGS ?=
export PATH := $(abspath $(VENV))/bin:$(PATH)
README = jupyter nbconvert --log-level ERROR --to markdown --stdout \
	--RegexRemovePreprocessor.patterns '\#\| hide' nbs/index.ipynb

.PHONY: demo test lint export check-export gpu-check

demo: $(VENV)/installed
	fsdpqlora demo

test: check-export
	nbdev_test --n-workers 2 --timing $(TEST_FLAGS)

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

gpu-check: $(VENV)/installed
	python benchmarks/gpu_check.py

# DISABLE_CUDA keeps hqq from compiling kernels that we do not use.
$(VENV)/installed: settings.ini constraints.txt
	$(PYTHON) -m venv $(VENV)
	DISABLE_CUDA=1 $(VENV)/bin/pip install --quiet -c constraints.txt -e '.[dev]'
	ln -sf nbdev-test $(VENV)/bin/nbdev_test
	touch $@
