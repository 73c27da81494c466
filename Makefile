# Each target sets up what it needs, in .venv and .tools.
PYTHON ?= python3
TORCH ?= torch==2.13.0
# Python compiles the few modules that are imported, and keeps them. Compiling all at install takes minutes.
PIP = .venv/bin/python -m pip install --quiet --disable-pip-version-check --no-compile
unexport PYTHONDONTWRITEBYTECODE
OLDEST = .tools/transformers-5.17
PACKAGES = .tools/packages
TRITON = .tools/triton
VLLM_VERSIONS ?= 0.32.0 0.36.0

# llama-cpp-python's own Python files, on the library that lies beside $LLAMA_SERVER, so that nothing is compiled.
LLAMA_CPP = .tools/llama-cpp-python
WITH_LLAMA_CPP = PYTHONPATH=$(CURDIR)/$(LLAMA_CPP) LLAMA_CPP_LIB_PATH=$(dir $(LLAMA_SERVER))../lib

PYTEST = .venv/bin/pytest -q -n 2 --dist worksteal

.PHONY: audit test test-slow test-exhaustive test-engines test-vllm model-types lint wheel-check

audit: .venv/product
	.venv/bin/vestige audit $(ARGS)

test: lint
	$(PYTEST) -m "not slow and not exhaustive and not engines" tests examples

# Simulations and every model family; then the model's code again under the oldest transformers that is supported;
# then the GPU's kernels in Triton's interpreter.
test-slow: .venv/development $(OLDEST) $(TRITON)
	$(PYTEST) -m "slow and not exhaustive" tests
	PYTHONPATH=$(OLDEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist.plugin -m "not slow and not exhaustive" tests/engine tests/context/test_erase_families.py
	PYTHONPATH=$(TRITON) TRITON_INTERPRET=1 $(PYTEST) -m "not exhaustive" tests/fused/test_kernels.py

test-exhaustive: .venv/development $(PACKAGES) $(TRITON)
	$(PYTEST) -m exhaustive tests --ignore tests/engine/test_packages.py --ignore tests/fused/test_kernels.py
	PYTHONPATH=$(PACKAGES) $(PYTEST) -m exhaustive tests/engine/test_packages.py
	PYTHONPATH=$(TRITON) TRITON_INTERPRET=1 $(PYTEST) -m exhaustive tests/fused/test_kernels.py

# Real servers, Ray, and a model from the hub.
test-engines: .venv/development $(PACKAGES) $(LLAMA_CPP)
	$(WITH_LLAMA_CPP) $(PYTEST) -m "engines and not exhaustive" tests --ignore tests/engine/test_packages.py
	PYTHONPATH=$(PACKAGES) $(PYTEST) -m "not exhaustive" tests/engine/test_packages.py

# vLLM's server, each version in an environment of its own.
test-vllm: .venv/development $(VLLM_VERSIONS:%=.tools/vllm-%/installed)
	for version in $(VLLM_VERSIONS); do VLLM_PYTHON=$(CURDIR)/.tools/vllm-$$version/bin/python \
		.venv/bin/pytest -q tests/servers/test_servers_vllm.py tests/servers/test_servers_forget.py $(ARGS) || exit; done

# A tiny checkpoint of every causal model type. It rewrites the tables in docs/models.md.
model-types: .venv/development
	.venv/bin/python benchmarks/models.py $(ARGS)

lint: .venv/development
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

wheel-check: .venv/development
	TORCH=$(TORCH) bash .ci/wheel-check

.venv/product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PIP) $(TORCH)
	$(PIP) -e .
	touch $@

# trl is there for its copies of real chat templates, and is never imported.
.venv/development: .venv/product
	$(PIP) -e ".[dev,gguf,mlx,ray]"
	$(PIP) --no-deps trl==1.20.0
	touch $@

$(OLDEST): | .venv/product
	$(PIP) --no-deps --target $@ transformers==5.17.0 "huggingface-hub<2"

.tools/vllm-%/installed: tests/servers/vllm-%.txt tests/servers/vllm-requirements.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile $(TORCH) -r $<
	$(@D)/bin/pip install --quiet --no-compile --no-deps vllm==$* torchvision==0.28.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11
	$(@D)/bin/pip install --quiet -e vllm-plugin
	touch $@

$(LLAMA_CPP): | .venv/product
	$(PIP) --no-deps --target $@ --config-settings wheel.cmake=false llama-cpp-python==0.3.24 diskcache

$(TRITON): | .venv/product
	$(PIP) --no-deps --target $@ triton==3.6.0

# Quantisers, adapters and kvpress. They lie apart, because transformers imports those that it finds.
$(PACKAGES): | .venv/product
	$(PIP) --no-deps --target $@ bitsandbytes einops hqq kvpress peft termcolor torchao
