PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder --ignore tests/test_notebooks.py
CPU_TORCH := torch==2.13.0+cpu

.PHONY: train test test-clusters test-sizes test-agents test-notebooks test-vllm test-models lint benchmark notebooks

train: .venv/.core
	$(BIN)/python -m training.run $(ARGS)

test: .venv/.test
	$(PYTEST) -m "not clusters and not sizes and not agents" $(ARGS)

test-clusters: .venv/.test
	$(PYTEST) -m clusters $(ARGS)

test-sizes: .venv/.test
	$(PYTEST) -m sizes $(ARGS)

test-agents: .venv/.test-agents
	.ci/agent-environments
	$(PYTEST) -m agents $(ARGS)

test-notebooks: .venv/.test
	$(BIN)/python -m pytest tests/test_notebooks.py

test-vllm: .venv/.test-agents
	.ci/vllm-environment
	.ci/vllm-test tests/rollout/engines/test_engines.py tests/rollout/engines/test_vllm.py tests/training/test_on_vllm.py \
	    tests/test_families.py tests/test_seeing_families.py tests/agents/test_clients.py -k vllm $(ARGS)

test-models: .venv/.test
	ROLLBOOK_ALL_MODELS=1 $(BIN)/python -m pytest tests/test_families.py tests/training/trainer/test_compiled.py $(ARGS)
	.ci/vllm-environment
	ROLLBOOK_ALL_MODELS=1 .ci/vllm-test tests/test_families.py -k vllm $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/.benchmark
	$(BIN)/python -m benchmarks $(ARGS)

notebooks: .venv/.notebooks
	$(BIN)/jupyter lab notebooks

# On Linux the default torch is a CUDA build of several gigabytes. With no GPU, look for the CPU build first: where pip
# already looks, then at PyTorch's own index. If neither has one, the default is installed with the project.
.venv/.torch:
	$(PYTHON) -c 'import sys; sys.exit("Rollbook needs Python 3.11 or newer: set PYTHON" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
	    $(BIN)/pip install -q '$(CPU_TORCH)' 2>/dev/null \
	    || $(BIN)/pip install -q '$(CPU_TORCH)' --index-url https://download.pytorch.org/whl/cpu || true; \
	fi
	touch $@

.venv/.core: .venv/.torch pyproject.toml
	$(BIN)/pip install -q -e .
	touch $@

.venv/.test .venv/.test-agents .venv/.lint .venv/.benchmark .venv/.notebooks: .venv/.%: .venv/.torch pyproject.toml
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
