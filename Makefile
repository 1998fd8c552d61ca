PYTHON ?= python3
BIN := .venv/bin
# Where there is an NVIDIA driver, the environment gets FlashInfer too.
EXTRAS ?= $(if $(shell command -v nvidia-smi),dev$(COMMA)cuda,dev)
COMMA := ,

.PHONY: serve test cluster-test lint bench gpu-check

# Two ranks need two GPUs; with fewer, the demo runs on the CPU.
serve: .venv/installed
	$(BIN)/latentserve serve --tensor-parallel 2 $(if $(word 2,$(shell nvidia-smi -L 2>/dev/null | cut -c1)),,--device cpu) $(ARGS)

test: .venv/installed
	$(BIN)/pytest -q -n 2 --dist loadgroup $(ARGS)

# As root, with Debian's openssh-server, rsync and iproute2. Its network reaches nothing else.
cluster-test: .venv/installed
	unshare --net $(BIN)/pytest -x -o addopts= tests/ray_up $(ARGS)

# mypy cannot follow the package-dir mapping, so it gets a folder in which `latentserve` links to the root.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .venv/source && ln -sfn ../.. .venv/source/latentserve
	cd .venv/source && ../bin/mypy --config-file ../../pyproject.toml $(addprefix latentserve/,cluster workers kernels)
	cd .venv/source && ../bin/lint-imports --no-logo ../../pyproject.toml

bench: .venv/installed
	PYTHONPATH=tests $(BIN)/python benchmarks/run.py $(ARGS)

# It needs only torch, triton and transformers, so it takes the system's Python where there is no .venv.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[$(EXTRAS)]'
	$(BIN)/pip install -q -c constraints.txt --no-deps flashinfer-python
	touch $@
