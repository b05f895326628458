PYTHON ?= python3
BIN := .venv/bin
ADDONS_PYTHON ?= python3.11
ADDONS_CASES ?= 110
ADDONS_SEED ?= 1
TOYS ?= --models=resnet50,ResNet50
# Only what is imported gets compiled, once. All of TensorFlow and PyTorch would take minutes.
INSTALL := -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check docs gpu-check horovod lint
.PHONY: test test-all test-addons test-jax test-wheel test-git

demo: .venv/.installed
	$(BIN)/kerasperf benchmark --model=resnet50 --batch_size=16

check: lint
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not (integration or job or slow)"

# Without a C++ compiler Horovod's tests are skipped, unless KERASPERF_REQUIRE_HOROVOD=1.
# Without `make .seaweedfs/bin/weed` those of cloud storage are, unless KERASPERF_REQUIRE_S3=1.
test: lint horovod
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

horovod: .venv/.installed-dev
	@if command -v "$${CXX:-c++}" > /dev/null || [ "$$KERASPERF_REQUIRE_HOROVOD" = 1 ]; \
	then $(BIN)/kerasperf install-horovod; \
	else echo "There is no C++ compiler, so Horovod's tests are skipped."; fi

# With XLA_FLAGS set, JAX optimises the tests' machine code as it does a user's.
test-all: export XLA_FLAGS ?=
test-all: TOYS :=
test-all: .kubernetes test test-addons test-jax test-wheel test-git
	$(BIN)/pytest -n 2 --dist loadfile -m slow

# tensorflow-addons needs TensorFlow 2.15, and that needs Python 3.9 to 3.11.
test-addons: .venv/.installed-dev .venv-addons/.installed
	.venv-addons/bin/python tests/optimizers/record_addons.py $(ADDONS_CASES) $(ADDONS_SEED) \
		> .venv-addons/record.jsonl
	KERASPERF_ADDONS_RECORD=.venv-addons/record.jsonl $(BIN)/pytest -q tests/optimizers/test_addons.py

# With no TensorFlow installed. The GPU check runs tests/contract, in half of its jobs.
test-jax: .venv-jax/.installed
	PYTHONPATH="$(CURDIR)" KERAS_BACKEND=jax .venv-jax/bin/python -m pytest -q -n 2 --dist loadfile \
		-m "backends and not slow" --ignore=tests/contract
	$(MAKE) gpu-check PYTHON=.venv-jax/bin/python \
		ARGS="--jobs=4 --precision=mixed_float16 $(TOYS) --output=build/gpu-check.json"

# Each installs into a new environment, with the oldest TensorFlow and Keras that we support.
test-wheel:
	$(PYTHON) .ci/check_install.py wheel

test-git:
	$(PYTHON) .ci/check_install.py git --workers=2

# It installs nothing: PYTHON must have JAX, Keras, PyTorch and pytest. See docs/gpu-check.md.
gpu-check:
	PYTHONPATH="$(CURDIR):$(CURDIR)/experiments$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -u -m gpu_check $(ARGS)

docs: .venv/.installed-dev
	$(BIN)/mkdocs build --strict

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python $(INSTALL) --editable ".[all,dev]"
	@touch $@ .venv/.installed

# The S3 server that the tests start.
.seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.seaweedfs" \
		--override-channels --channel conda-forge seaweedfs

# The control plane on which the tests try examples/clusters/kubernetes.yaml.
.kubernetes:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.kubernetes" \
		--override-channels --channel conda-forge etcd kubernetes-client kubernetes-server

.venv-addons/.installed:
	$(ADDONS_PYTHON) -m venv .venv-addons
	.venv-addons/bin/python $(INSTALL) tensorflow==2.15.1 tensorflow-addons==0.23.0
	@touch $@

.venv-jax/.installed: Makefile
	$(PYTHON) -m venv .venv-jax
	.venv-jax/bin/python $(INSTALL) absl-py fsspec jax keras lazy-loader pillow psutil \
		rich grain hypothesis pandas pytest pytest-xdist s3fs torch==2.13.0
	@touch $@
