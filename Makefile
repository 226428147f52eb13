# Each target does its own set-up, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

# The tests start thousands of processes, and without cached bytecode each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-faults test-integrations test-mirror test-network test-operations test-verl test-vllm
.PHONY: test-gpu test-slow test-install fuzz fault-seeds soak lint format
.PHONY: bench-codec bench-live bench-models bench-cases bench-scale bench-run bench-gpu bench-swarm bench-loop bench-lab

setup: $(READY)

$(READY): pyproject.toml requirements-dev.txt
	sh scripts/prerequisites.sh $(PYTHON)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

demo: $(READY)
	$(BIN)/p2psync demo $(ARGS)

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

# The promises of docs/guarantees.md, under crashes and faulty peers.
test-faults: $(READY)
	$(BIN)/pytest -m faults --numprocesses 2 --dist worksteal --timeout 400 $(ARGS)

# TRL, PEFT, FSDP2 and the built-in server, on small models, SGLang's source, and test-gpu's rehearsal.
SGLANG_SOURCE ?= $(CURDIR)/build/sglang-0.5.23/sglang:$(CURDIR)/build/sglang-1.0.1/sglang
test-integrations: $(READY)
	for release in 0.5.23 1.0.1; do sh scripts/sglang-source.sh $(BIN)/python build/sglang-$$release $$release; done
	SGLANG_SOURCE="$(SGLANG_SOURCE)" $(BIN)/pytest -m integrations --numprocesses 2 --dist worksteal --timeout 600 $(ARGS)

# Nodes with a mirror. The S3 server is SeaweedFS, from conda-forge; without it those tests skip, and say why.
test-mirror: $(READY)
	sh scripts/mirror-prerequisites.sh build/seaweedfs
	$(BIN)/pytest -m mirror --numprocesses 2 --dist loadfile -rfEs --timeout 400 $(ARGS)

# Real nodes in network namespaces, which need Linux and root, and js-libp2p. What cannot run skips, and says why.
test-network: $(READY)
	sh scripts/network-prerequisites.sh
	$(BIN)/pytest -m network --numprocesses 3 --dist worksteal -rfEs --timeout 400 $(ARGS)

# Commands as an operator runs them, beside a real Prometheus. What lacks its program skips, and says why.
test-operations: $(READY)
	sh scripts/prometheus-prerequisites.sh build/prometheus
	PATH="$$PATH:$(CURDIR)/build/prometheus/usr/bin" $(BIN)/pytest -m operations --numprocesses 2 --dist worksteal -rfEs --timeout 400 $(ARGS)

# The device path on a GPU. Without one it says so, and runs nothing. See docs/gpu.md.
test-gpu: $(READY)
	$(BIN)/python -m tests.gpu $(ARGS)

# Each builds an environment of its own, of several GB, under build/. Its numba would overwrite .venv's cached kernels.
test-verl test-vllm: export NUMBA_CACHE_DIR = $(CURDIR)/build/$@-kernels
test-verl:
	sh scripts/verl-test-env.sh $(PYTHON) build/verl-env
	build/verl-env/bin/pytest -m engines tests/integrations/test_verl.py --timeout 900 $(ARGS)

test-vllm:
	sh scripts/vllm-test-env.sh $(PYTHON)
	build/vllm-env/bin/pytest -m engines tests/integrations/vllm/test_live*.py $(ARGS)

# Downloads a model.
test-slow: $(READY)
	$(BIN)/pytest -m slow --ignore tests/install --timeout 1800 $(ARGS)

# Installs the package as users do, on each Python and at both ends of its dependencies' ranges. The environments take
# about 15 GB, and are kept for the next run.
INSTALL_ENVS ?= build/install-envs
test-install: $(READY)
	INSTALL_ENVS=$(INSTALL_ENVS) $(BIN)/pytest -m slow tests/install --timeout 1800 $(ARGS)

SEEDS ?= 10000
fault-seeds: $(READY)
	$(BIN)/python -m tests.faults.simulation 0 $(SEEDS)

VERSIONS ?= 2000
soak: $(READY)
	$(BIN)/python -m tests.faults.soak $(VERSIONS)

# Linux on x86-64, where atheris has wheels.
FUZZ_SECONDS ?= 600
fuzz: $(READY)
	$(BIN)/python -m pip install --quiet atheris==3.0.0
	for target in frame patch table wire invite home; do $(BIN)/python -m tests.fuzz $$target $(FUZZ_SECONDS) || exit 1; done

# docs/performance.md says what each measures. Run them while nothing else runs.
bench-codec bench-live bench-models bench-cases bench-scale bench-run bench-gpu: bench-%: $(READY)
	$(BIN)/python -m simulations.bench.$* $(ARGS)

bench-swarm bench-loop bench-lab: bench-%: $(READY)
	sh scripts/network-prerequisites.sh
	$(BIN)/python -m simulations.bench.$* $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
