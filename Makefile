PYTHON ?= python3
BIN := .venv/bin
SGLANG_VENV ?= .venv-sglang
VLLM_VENV ?= .venv-vllm
WORKERS ?= 2
# The tests' tensors are tiny, so processes gain more than torch's threads do.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist worksteal
STORES := $(CURDIR)/build/stores
# Mooncake's clients listen on every interface, so they get a network that has only loopback.
WITH_STORES := PATH=$(STORES)/bin:$$PATH LD_LIBRARY_PATH=$(STORES)/mooncake tests/isolated
KERNELS := build/vllm-cpu/kernels.so
PREVIOUS_VLLM := $(VLLM_VENV)/previous
VLLM_PYTEST := OMP_NUM_THREADS=1 $(VLLM_VENV)/bin/pytest -n $(WORKERS) --dist worksteal
# The tests that lean most on vLLM's internals.
SENSITIVE := $(patsubst %,tests/vllm/test_%.py,adapters deletion deployments hits identity reports start_up states vllm_releases)
NATIVE := CMakeLists.txt pyproject.toml $(wildcard csrc/*)

# The environments are installed without bytecode. Were none kept, every process that a test starts
# would compile torch and its server again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-mutants test-slow test-storage test-sglang test-vllm test-vllm-previous changes surfaces venvs vllm-kernels bench-stores lint format extension test-gpu sanitize

demo: .venv/.installed
	$(BIN)/hiradix demo

test: .venv/.installed build/promtool
	$(PYTEST) $(ARGS)

test-mutants: .venv/.installed
	$(PYTEST) -m mutants $(ARGS)

test-slow: .venv/.installed $(KERNELS)
	$(PYTEST) -m slow $(ARGS)
	$(VLLM_VENV)/bin/pytest -m 'slow and not gpu' tests/vllm/test_engine.py tests/vllm/test_serve.py \
		tests/vllm/test_vllm_doctor.py

test-storage: .venv/.installed $(SGLANG_VENV)/.installed build/stores/.installed
	$(WITH_STORES) env $(PYTEST) -m stores tests/storage $(ARGS)
	$(WITH_STORES) $(SGLANG_VENV)/bin/pytest -m 'stores and not slow' tests/sglang $(ARGS)

bench-stores: .venv/.installed build/stores/.installed
	for store in valkey mooncake s3; do \
		$(WITH_STORES) $(BIN)/python bench/storage.py $$store --tokens 4096 $(ARGS) || exit; \
	done

test-sglang: $(SGLANG_VENV)/.installed
	OMP_NUM_THREADS=1 $(SGLANG_VENV)/bin/pytest -n $(WORKERS) --dist loadfile tests/sglang $(ARGS)

test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_PYTEST) tests/vllm $(ARGS)

test-vllm-previous: $(PREVIOUS_VLLM)/.installed
	PYTHONPATH=$(abspath $(PREVIOUS_VLLM)) $(VLLM_PYTEST) $(SENSITIVE) $(ARGS)

venvs: .venv/.installed $(SGLANG_VENV)/.installed $(PREVIOUS_VLLM)/.installed

changes: .venv/.installed
	$(if $(SERVER),,$(error say SERVER=sglang or SERVER=vllm))
	rm -rf build/wheels
	$(BIN)/pip download -q --no-deps --only-binary :all: -d build/wheels/newest $(SERVER)
	$(BIN)/pip download -q --no-deps --only-binary :all: -d build/wheels/tested $(SERVER) \
		-c tests/$(SERVER)/requirements-no-deps.txt
	$(BIN)/hiradix changes $(SERVER) build/wheels/newest/*.whl --since build/wheels/tested/*.whl

surfaces: venvs
	$(SGLANG_VENV)/bin/hiradix changes sglang --record
	$(VLLM_VENV)/bin/hiradix changes vllm --record
	PYTHONPATH=$(PREVIOUS_VLLM) $(VLLM_VENV)/bin/hiradix changes vllm --record

vllm-kernels: $(KERNELS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror csrc/*

format: .venv/.installed
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i csrc/*

# Unlike an ordinary install, this fails without nvcc.
extension: .venv/.tools
	HIRADIX_CUDA=ON $(BIN)/pip install -q --no-build-isolation --no-deps -Cbuild-dir=build/dev -e .

# These two use $(PYTHON) with the packages that it has, and need no network.
# Their -m replaces the default, so the slow GPU tests run too.
test-gpu: build/gpu/.installed
	$(PYTHON) -m pytest -m 'gpu and not stores' --require-gpu $(ARGS)

sanitize: build/gpu/.installed
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		$(PYTHON) -m pytest -m gpu --require-gpu tests/transfer/test_engines.py \
		tests/transfer/test_codec.py $(ARGS)

.venv/.tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -r requirements-dev.txt
	cupy=$$($(BIN)/python -c 'import torch; torch.cuda.is_available() and print(torch.version.cuda[:2])'); \
		[ -z "$$cupy" ] || $(BIN)/pip install -q "cupy-cuda$${cupy}x==14.2.0"
	touch $@

.venv/.installed: .venv/.tools $(NATIVE)
	$(BIN)/pip install -q --no-build-isolation --no-deps -Cbuild-dir=build/dev -e .
	touch $@

# Mooncake's wheel needs libibverbs even over TCP. Only that is put on the library path.
build/stores/.installed:
	micromamba create -q -y -p $(STORES) -c conda-forge valkey-server=9.1 rdma-core \
		seaweedfs=4.18 etcd
	mkdir -p $(STORES)/mooncake
	ln -sf $(STORES)/lib/libibverbs.so.1 $(STORES)/lib/libnl-*.so.200 $(STORES)/mooncake
	touch $@

# conda-forge's Prometheus has no promtool. Without it, the tests that run the alert rules are skipped.
build/promtool:
	-mkdir -p $@ && cd $@ && apt-get download prometheus && dpkg-deb -x prometheus_*.deb . && rm prometheus_*.deb

# SGLang's own requirements are those of a GPU server, so the CPU rig lists what it needs.
$(SGLANG_VENV)/.installed: pyproject.toml $(wildcard tests/sglang/requirements*.txt)
	$(PYTHON) -m venv $(SGLANG_VENV)
	$(SGLANG_VENV)/bin/pip install -q --no-compile -r tests/sglang/requirements.txt
	HIRADIX_CUDA=OFF $(SGLANG_VENV)/bin/pip install -q --no-compile --no-deps \
		-r tests/sglang/requirements-no-deps.txt -e .
	touch $@

# The same goes for vLLM's.
$(VLLM_VENV)/.installed: pyproject.toml $(wildcard tests/vllm/requirements*.txt)
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install -q --no-compile -r tests/vllm/requirements.txt
	HIRADIX_CUDA=OFF $(VLLM_VENV)/bin/pip install -q --no-compile --no-deps \
		-r tests/vllm/requirements-no-deps.txt -e .
	touch $@

$(PREVIOUS_VLLM)/.installed: tests/vllm/requirements-previous.txt | $(VLLM_VENV)/.installed
	rm -rf $(@D)
	$(VLLM_VENV)/bin/pip install -q --no-compile --no-deps --target $(@D) -r $<
	touch $@

# vLLM's wheel has no CPU kernels, so they come from its source distribution.
$(KERNELS): tests/vllm/build_cpu_kernels.py tests/vllm/requirements-no-deps.txt | $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python $< $@

# The extension goes beside the sources, so that nothing is installed into $(PYTHON).
build/gpu/.installed: $(NATIVE)
	HIRADIX_CUDA=ON CUDAARCHS=native $(PYTHON) -m pip install -q --no-index --no-build-isolation \
		--no-deps --upgrade --target build/gpu .
	cp build/gpu/hiradix/_cuda*.so hiradix/
	touch $@
