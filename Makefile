MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PYTHON ?= python3
FLOORS ?= build/floors
BIN := .venv/bin
SOURCES := benchmarks parallel serve_app training workers

# On Linux, PyPI's torch brings gigabytes of CUDA. Any other build is named as PyTorch's index names it, such as cu126.
TORCH_BUILD ?= $(shell [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && echo cpu || echo pypi)
TORCH_INDEX ?= https://download.pytorch.org/whl/$(TORCH_BUILD)
TORCH = $(shell grep '^torch==' constraints.txt)+$(TORCH_BUILD)

.PHONY: install serve test test-floors lint gpu-check

install: .venv/installed-dev

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("This needs Python 3.11 or newer: set PYTHON to one.")'
	$(PYTHON) -m venv .venv

# pip's own sources come first, since they may be a mirror on a machine that reaches nothing else.
.venv/torch-chosen: constraints.txt | $(BIN)/pip
ifneq ($(TORCH_BUILD),pypi)
	@echo "Installing $(TORCH). For PyPI's build, which has CUDA, delete .venv and set TORCH_BUILD=pypi."
	@$(BIN)/pip install --no-deps '$(TORCH)' 2>/dev/null \
		|| $(BIN)/pip install --no-deps --retries 1 --index-url '$(TORCH_INDEX)' '$(TORCH)' \
		|| echo "$(TORCH_INDEX) did not give it, so torch comes from PyPI, with 6 GB of CUDA. TORCH_INDEX names a mirror."
endif
	touch $@

# Enough to serve, with openai for the README's example and pytest for gpu-check.
.venv/installed: .venv/torch-chosen pyproject.toml
	$(BIN)/pip install --constraint constraints.txt --editable . openai pytest
	touch $@

.venv/installed-dev: .venv/torch-chosen pyproject.toml
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch .venv/installed $@

serve: .venv/installed
	exec $(BIN)/outrider serve $(MODEL) $(ARGS)

# A file stays on one worker, since its tests share servers and models. tests/conftest.py starts the longest first.
# Every Ray actor imports the source, and where PYTHONDONTWRITEBYTECODE is set would compile it anew.
test: install
	$(BIN)/python -m compileall -q $(SOURCES) kernels outrider
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# The same tests with the oldest release of each dependency that pyproject.toml admits.
test-floors: install
	$(BIN)/uv venv --clear --python $(BIN)/python $(FLOORS)
	$(BIN)/uv pip compile --quiet --resolution lowest-direct --no-deps pyproject.toml --output-file $(FLOORS)/floors.txt
	$(BIN)/uv pip install --compile-bytecode --python $(FLOORS) --constraint $(FLOORS)/floors.txt --editable '.[dev]'
	$(FLOORS)/bin/python -m pytest $(ARGS)

# It installs nothing, since a GPU image comes with its own torch, triton, transformers and pytest.
gpu-check:
	$(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON)) -m outrider.benchmarks.gpu_check $(ARGS)

# The type and import checkers need the package as one tree, so they get a folder of links to it.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/lint/outrider && mkdir -p build/lint/outrider/kernels && touch build/lint/outrider/kernels/__init__.py
	ln -s $(abspath $(wildcard kernels/*.py) kernels/checks kernels/cpu kernels/gpu) build/lint/outrider/kernels/
	ln -s $(abspath $(SOURCES) $(wildcard outrider/*.py) outrider/lora outrider/py.typed) build/lint/outrider/
	cd build/lint && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p outrider
	cd build/lint && ../../$(BIN)/lint-imports ../../pyproject.toml --no-cache
