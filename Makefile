# The first of these that is supported makes the environment. For later Pythons, some libraries have no wheels.
PYTHON ?= python3 python3.14 python3.13 python3.12 python3.11
SUPPORTED := import ensurepip, sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14) or "t" in sys.abiflags)
# An environment that has CUDA keeps it, since a cluster's login node has no GPU of its own.
GPU ?= $(shell { nvidia-smi -L || ls -d .venv/lib/*/site-packages/nvidia; } >/dev/null 2>&1 && echo yes || echo no)
TORCH_INDEX ?= https://download.pytorch.org/whl/cpu
BIN := .venv/bin

.PHONY: demo test check options
.DELETE_ON_ERROR:

demo: .venv/installed
	$(BIN)/volnet demo

test: .venv/installed-dev
	$(BIN)/pytest -q -ra -n auto --maxprocesses 4

check: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	@for python in $(PYTHON); do $$python -c '$(SUPPORTED)' 2>/dev/null && exec $$python -m venv .venv; done; \
	echo "None of $(PYTHON) is a standard Python 3.11 to 3.14 with its venv module (on Debian, python3-venv)." >&2; \
	echo "Install one, or name it: make PYTHON=/path/to/python" >&2; exit 1

# PyPI's torch for Linux brings several GB of CUDA. Look for the CPU build where pip looks, and then at PyTorch's index.
.venv/torch.txt: constraints.txt | $(BIN)/pip
	@sed -n 's/^torch==[0-9.]*/&+cpu/p' constraints.txt >$@
	@if [ "$$(uname)" = Linux ] && [ $(GPU) = no ]; then \
	  echo "There is no GPU here, so PyTorch's CPU build is enough. For CUDA, delete .venv and add GPU=yes."; \
	  $(BIN)/pip install --no-deps -r $@ 2>/dev/null || \
	  $(BIN)/pip install --no-deps -r $@ --index-url $(TORCH_INDEX) --retries 1 --timeout 10 || \
	  echo "The CPU build cannot be had. Going on with PyPI's, which takes several GB."; \
	fi

.venv/installed: pyproject.toml constraints.txt | .venv/torch.txt
	$(BIN)/pip install -c constraints.txt -e ".[all]"
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | .venv/torch.txt
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@ .venv/installed

options: .venv/installed
	$(BIN)/python docs/write_options.py
