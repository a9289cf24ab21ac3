PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 4

.PHONY: demo test toolchains test-toolchains test-old-cpu lint docs nightly nightly-matrix nightly-sweeps nightly-torch nightly-merge constraints

demo: $(VENV)/.installed
	$(BIN)/export-mlir docs/examples/mlp.py -o -
	$(BIN)/export-mlir docs/examples/transformer.py --gradients
	$(BIN)/export-mlir docs/examples/transformer.py --target onnx

test: $(VENV)/.installed-dev
	$(PYTEST) $(PYTEST_ARGS)

# PyTorch and oneDNN pick kernels by the processor, and those differ in rounding and on infinities.
test-old-cpu: nightly-torch
	ATEN_CPU_CAPABILITY=default ONEDNN_MAX_CPU_ISA=SSE41 $(PYTEST) $(PYTEST_ARGS)

# The toolchains take 1.4 GB in the user's cache, and tpu needs a Python 3.10 beside this one.
TOOLCHAINS ?= tosa tpu vela

toolchains: $(VENV)/.installed-dev
	$(BIN)/export-mlir toolchain install $(TOOLCHAINS)

test-toolchains: toolchains
	$(PYTEST) -m toolchain tests/exporter/runtimes/toolchains $(PYTEST_ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python -m tools.reference_pages

# docs/how-to/nightly.md describes the variables.
OUT ?= out/nightly
REPORT_FLAGS = --out $(OUT) $(addprefix --baseline ,$(BASELINE))

# Both parts run even if one fails. Of several shards, only the first runs the tests.
nightly:
	$(MAKE) --keep-going nightly-matrix $(if $(filter 1/%,$(or $(SHARD),1/1)),test-old-cpu)

nightly-torch: $(VENV)/.installed-dev
	$(if $(TORCH),$(BIN)/python -m pip install -q --upgrade '$(TORCH)')

# As a module, so that the suite in tools/ can be imported.
nightly-matrix: nightly-torch
	$(BIN)/python -m conformance matrix nightly.toml $(REPORT_FLAGS) $(addprefix --targets ,$(TARGETS)) \
		$(addprefix --shard ,$(SHARD)) $(addprefix --seed ,$(SEED)) $(NIGHTLY_ARGS)

# timm's torchvision chooses its own release of torch, so the sweeps have an environment of their own.
nightly-sweeps:
	$(PYTHON) -m venv $(VENV)-sweeps
	$(VENV)-sweeps/bin/python -m pip install -q -e '.[transformers,timm]' pytest
	$(VENV)-sweeps/bin/python -m pytest -q tests/exporter/frontend/capture/test_vision_operators.py
	$(VENV)-sweeps/bin/mlir-conformance models transformers timm causal --modes forward --out $(OUT)-sweeps \
		--expectations nightly-sweeps.toml $(addprefix --target ,$(TARGET)) $(addprefix --shard ,$(SHARD))

nightly-merge: $(VENV)/.installed
	$(BIN)/mlir-conformance merge $(SHARDS) $(REPORT_FLAGS)

# Pins what is installed now. A local version such as +cpu is dropped, so that any build of that release fits.
constraints: $(VENV)/.installed-dev
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' | grep -Ev '^(nvidia|cuda|triton)' > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev]'
	$(BIN)/python -m pip install -q -c constraints.txt --no-deps openvino  # Without its telemetry package.
	touch $(VENV)/.installed $@
