PYTHON ?= python3
BIN := .venv/bin
# Once there is a .venv, its Python is the one that counts.
RUN := $(if $(realpath $(BIN)/python),$(BIN)/python,$(PYTHON))
# docs/install.md describes GPUS, TORCH and EXTRAS.
ifndef GPUS
GPUS := $(or $(shell $(RUN) deploy/install.py --count-gpus 2>/dev/null),0)
endif
TORCH ?= auto
DEVICE := $(if $(filter 0,$(GPUS)),cpu,cuda)
RANKS := $(if $(filter 1,$(GPUS)),1,2)
# A flag cannot be given twice, so `make serve` leaves out those that ARGS has.
RANKS_FLAG := $(if $(filter --tensor-parallel% --tensor_parallel% --tp% -tp%,$(ARGS)),,--tensor-parallel $(RANKS))
DEVICE_FLAG := $(if $(filter --device --device=%,$(ARGS)),,$(if $(filter cpu,$(DEVICE)),--device cpu))
INSTALL := $(RUN) deploy/install.py --gpus $(GPUS) --torch $(TORCH) $(if $(EXTRAS),--extras '$(EXTRAS)')
# The name of this file holds the choices, so that a change of them installs again.
CHOICES := .venv/choices-$(DEVICE)-$(TORCH)-$(subst $() ,,$(EXTRAS))
INSTALL_INPUTS := pyproject.toml constraints.txt deploy/install.py $(CHOICES)
# Other projects' clients call home, so they get a network with only loopback. It needs iproute2.
OFFLINE := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$0" "$$@"'
CLIENT_TESTS := HF_HUB_OFFLINE=1 $(OFFLINE) .venv/clients/bin/pytest -q -o addopts= tests/clients
AGENTS := .venv/clients/agents
CAPABLE_MODEL ?= HuggingFaceTB/SmolLM2-1.7B-Instruct

.PHONY: serve test slow-test client-test client-test-capable cluster-test lint lint-docker bench gpu-build gpu-check pins pins-check

serve: .venv/serving
	$(BIN)/latentserve serve $(strip $(RANKS_FLAG) $(DEVICE_FLAG)) $(ARGS)

# The tests start many processes. Without cached bytecode, each would compile the source again.
test slow-test: export PYTHONDONTWRITEBYTECODE :=

test: .venv/installed
	$(BIN)/pytest -q -n 3 --dist loadgroup --no-loadscope-reorder -m 'not slow' $(ARGS)

slow-test: .venv/installed
	$(BIN)/pytest -q -n 3 --dist loadgroup --no-loadscope-reorder -m slow $(ARGS)

client-test: .venv/clients/installed $(AGENTS)/installed
	.venv/clients/bin/python tests/clients/fetch.py
	$(CLIENT_TESTS) -m 'not capable_model' $(ARGS)

# Not in CI: it downloads 3.4 GB, and takes minutes on a CPU.
client-test-capable: .venv/clients/installed
	.venv/clients/bin/python tests/clients/fetch.py $(CAPABLE_MODEL)
	CAPABLE_MODEL=$(CAPABLE_MODEL) $(CLIENT_TESTS) -m capable_model $(ARGS)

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
	cd deploy && ../$(BIN)/mypy --config-file ../pyproject.toml --cache-dir ../.venv/mypy-deploy install.py pins.py

# Debian does not package hadolint, so there is a second choice, which needs npm.
lint-docker:
	$(if $(shell command -v hadolint),hadolint,npx --yes dockerfile-utils@0.16.3 lint) Dockerfile

bench: .venv/installed
	PYTHONPATH=tests/support $(BIN)/python benchmarks/run.py $(ARGS)

# Not in CI. It needs the CUDA toolkit and no GPU, and the first build takes hours on two cores.
gpu-build: .venv/installed
	$(BIN)/pytest -q -o addopts= tests/gpu_build $(ARGS)

# It needs only torch, triton and transformers, so it takes the system's Python where there is no .venv.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

# To move a pin: make pins ARGS="--upgrade-package ray"
pins:
	$(RUN) deploy/pins.py $(ARGS)

pins-check:
	$(RUN) deploy/pins.py --check

.venv/serving: $(INSTALL_INPUTS)
	$(INSTALL)
	@touch $@

.venv/installed: $(INSTALL_INPUTS)
	$(INSTALL) --dev
	@touch $@ .venv/serving

# Apart from .venv, where every process of Serve would import the pandas that they bring.
.venv/clients/installed: $(INSTALL_INPUTS)
	$(RUN) deploy/install.py .venv/clients --gpus 0 --extras clients --dev
	@touch $@

# An install script starts its agent once. So the scripts run apart, with no network and a home of their own.
$(AGENTS)/installed: tests/clients/package.json
	mkdir -p $(AGENTS)/home && cp $< $(AGENTS)
	cd $(AGENTS) && npm install --ignore-scripts --no-package-lock --no-audit --no-fund
	cd $(AGENTS) && $(OFFLINE) env -i PATH="$$PATH" HOME="$$PWD/home" npm rebuild --no-update-notifier
	@touch $@

$(CHOICES):
	@mkdir -p .venv && rm -f .venv/choices-* && touch '$@'
