PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.installed
	$(BIN)/kerasperf benchmark --model=resnet50 --batch_size=16

# Without a C++ compiler Horovod's tests are skipped, unless KERASPERF_REQUIRE_HOROVOD=1.
test: lint
	@if command -v "$${CXX:-c++}" > /dev/null || [ "$$KERASPERF_REQUIRE_HOROVOD" = 1 ]; \
	then $(BIN)/kerasperf install-horovod; \
	else echo "There is no C++ compiler, so Horovod's tests are skipped."; fi
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[all,dev]"
	@touch $@ .venv/.installed
