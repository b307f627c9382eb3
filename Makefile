MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
PYTHON ?= python3

BIN := .venv/bin
# The folder is listed so that removing a source counts as a change.
BUILD_INPUTS := pyproject.toml CMakeLists.txt csrc $(wildcard csrc/*)

.PHONY: serve test lint amd sanitize

serve: .venv/installed
	$(BIN)/headrace serve $(MODEL) $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

amd: .venv/installed-dev
	$(BIN)/python -O -m tests.kernels.compile_for_amd $(ARGS)

# Python is not built with the sanitizer, so its library has to be loaded first.
sanitize: .venv/installed-dev
	cmake -B build/sanitized -DCMAKE_CXX_FLAGS='-fsanitize=address -g1'
	cmake --build build/sanitized --parallel 2 $(ISA:%=--target headrace_%)
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -p tests.kernels.sanitized --capture=sys \
	    tests/kernels tests/lora/test_kernels.py -k 'cpu and not gpu and not temporaries and not reused' $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

# Most of what the tests' packages hold is never imported. The rest is compiled on first use.
unexport PYTHONDONTWRITEBYTECODE
.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --no-compile --editable '.[dev]'
	touch $@ .venv/installed
