PYTHON ?= python3
BIN := .venv/bin
CUDA_BIN := .venv-cuda/bin
LOWEST_BIN := .venv-lowest/bin
TORCH_VENV := .venv-torch-$(TORCH)
CONSTRAINTS ?= constraints.txt
# For a driver that is too old for the pinned CUDA build, name a file that pins another.
CUDA_CONSTRAINTS ?= constraints-cuda.txt
# More workers than CI has cores: the cluster's tests, and those of deadlocks, mostly wait.
WORKERS := --numprocesses 3 --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-fast test-nccl test-gpu test-torch test-lowest lint bench

demo: .venv/has-lab
	$(BIN)/hpc-ddp demo

test: .venv/has-test
	$(BIN)/pytest $(WORKERS) $(ARGS)

test-fast: .venv/has-test
	$(BIN)/pytest $(WORKERS) -m fast $(ARGS)

test-nccl: .venv-cuda/has-fakegpu
	$(CUDA_BIN)/pytest $(WORKERS) --gpus pretend $(ARGS)

test-gpu: .venv-cuda/has-test
	$(CUDA_BIN)/pytest --gpus real $(ARGS)

# The tests of GPUs and the oracle on pretend GPUs, with any version of torch: make test-torch TORCH=2.15.0
test-torch: $(TORCH_VENV)/has-fakegpu
	$(TORCH_VENV)/bin/pytest $(WORKERS) --gpus pretend $(or $(ARGS),-k 'test_gpu or test_oracle')

test-lowest: .venv-lowest/has-test
	$(LOWEST_BIN)/pytest $(WORKERS) $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The peers stay out of the environment: one takes over JupyterLab, and the other brings many packages.
bench: .venv/has-test
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/peers jupyter-distributed==0.1.1
	$(BIN)/pip install --quiet --upgrade --target .venv/monarch torchmonarch==0.7.0
	$(BIN)/python -m benchmarks $(ARGS)

# The pip that comes with Python 3.11 takes a minute longer over these packages.
$(BIN)/python $(CUDA_BIN)/python $(LOWEST_BIN)/python $(TORCH_VENV)/bin/python:
	$(PYTHON) -m venv --upgrade-deps $(@:/bin/python=) >/dev/null

# An editable install copies the panel's files, so a rebuilt panel is installed again.
.venv/has-%: pyproject.toml constraints.txt labextension/prebuilt/sources.sha256 | $(BIN)/python
	$(BIN)/pip install --quiet --constraint $(CONSTRAINTS) --editable '.[$*]'
	touch $@

.venv-cuda/has-%: pyproject.toml $(CUDA_CONSTRAINTS) | $(CUDA_BIN)/python
	$(CUDA_BIN)/pip install --quiet --no-compile --constraint $(CUDA_CONSTRAINTS) --editable '.[$*]'
	touch $@

# With ===, since == would also take a CPU build of that version.
$(TORCH_VENV)/has-fakegpu: pyproject.toml | $(TORCH_VENV)/bin/python
	$(if $(TORCH),,$(error Name a version, as in TORCH=2.15.0))
	$(TORCH_VENV)/bin/pip install --quiet --no-compile 'torch===$(TORCH)' --editable '.[fakegpu]'
	touch $@

# Each lower bound in pyproject.toml becomes a pin.
.venv-lowest/has-test: pyproject.toml | $(LOWEST_BIN)/python
	sed -n '/^dependencies/,/^lab/p' $< | grep -oE '[a-z-]+>=[0-9]+(\.[0-9]+)*' | sed 's/>=/==/' >.venv-lowest/pins.txt
	$(LOWEST_BIN)/pip install --quiet --no-compile --constraint .venv-lowest/pins.txt --editable '.[test]'
	touch $@
