PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
TEST_PROCESSES ?= 2

VENV ?= .venv
# 1 takes the CUDA build of torch, and 0 the CPU build.
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo 1 || echo 0)
# 0 leaves PyTriton out even where it can be installed.
PYTRITON ?= 1

BIN := $(VENV)/bin
PYTEST = $(BIN)/pytest --numprocesses $(TEST_PROCESSES) --dist loadfile --no-loadscope-reorder
TORCH := torch==2.13.0
NATIVE := $(shell find engine/backends/cpu/native -type f)

# Installs the dependencies in pyproject.toml, and those of the extra that it is called with.
requirements = $(BIN)/python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
  from build_hooks.pytriton_requirement import dynamic_metadata; pytriton = dynamic_metadata({}, project)["dependencies"]; \
  print(*project["dependencies"], *pytriton, *project["optional-dependencies"].get("$(1)", []), sep="\n")' \
  $(if $(filter 0,$(PYTRITON)),| grep -v ^nvidia-pytriton) | $(BIN)/pip install -q -r /dev/stdin

.PHONY: install runtime serve test test-quick lint bench peers scenarios soak gpu-check

install: $(VENV)/.dev

# The product alone, copied into $(VENV), which then needs no checkout. The images are built this way.
runtime: $(VENV)/.torch
	$(call requirements)
	$(BIN)/pip install -q --no-deps .

serve: $(VENV)/.installed
	exec $(BIN)/python -m deploy.serve_triton --hf_model_id_path $(MODEL) $(ARGS)

test: install
	$(PYTEST) $(ARGS)

# For everyday work. It leaves out, by name, what mostly waits for child processes, compilers or large models.
SLOW_FOLDERS := soak cuda transformers megatron export
SLOW_FILES := accuracy builds sources tensor_parallel ray replica_processes life_cycle scenarios stress docs examples \
  command deploy_pytriton launcher_flags plain_deployables serve_triton served stock_pytriton huggingface fuzz load \
  large_requests other_tools job resume targets front supervisor real_templates serve_megatron
test-quick: install
	@$(PYTEST) $(SLOW_FOLDERS:%=--ignore-glob='tests*/%') $(SLOW_FILES:%=--ignore-glob='tests*/test_%.py') \
	  -k 'not slow and not [replicas]' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

peers: install
	$(BIN)/python -m benchmarks.install_peers $(ARGS)

scenarios: install
	$(BIN)/python -m tests.engine.repeat_scenarios --repeats 200 $(ARGS)

soak: install
	$(BIN)/python -m tests.soak $(ARGS)

# It installs nothing, so that it runs on a GPU machine that has torch and no network.
GPU_PYTHON := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU")'
	$(GPU_PYTHON) -m tests.gpu_check $(ARGS)

# The default build of torch brings gigabytes of CUDA. Without a GPU, look for the CPU build:
# first where pip already looks, then through uv, which knows where PyTorch publishes it.
$(VENV)/.torch:
	@echo "Creating $(VENV) and installing torch ..."
	@$(PYTHON) -m venv $(VENV)
	@[ $(CUDA) = 0 ] && $(BIN)/pip install -q '$(TORCH)+cpu' 2>/dev/null || \
	  { [ $(CUDA) = 0 ] && $(BIN)/pip install -q uv && \
	    $(BIN)/uv pip install --python $(BIN)/python --torch-backend cpu '$(TORCH)' && $(BIN)/pip uninstall -qy uv; } || \
	  $(BIN)/pip install '$(TORCH)'
	@touch $@

$(VENV)/.installed: $(VENV)/.torch pyproject.toml $(NATIVE)
	@echo "Installing the dependencies and compiling the CPU kernels; the first time takes a few minutes ..."
	@$(call requirements)
	@$(BIN)/pip install -q --no-deps -e .
	@touch $@

# The tests run NeMo's own clients and read real chat templates from trl. Neither needs its heavy dependencies.
$(VENV)/.dev: $(VENV)/.installed
	@echo "Installing the tools for tests and benchmarks ..."
	@$(call requirements,dev)
	@$(BIN)/pip install -q --upgrade --no-deps --ignore-requires-python --target $(VENV)/nemo nemo-export-deploy==0.7.1
	@$(BIN)/pip install -q --upgrade --no-deps --target $(VENV)/trl trl==1.20.0
	@touch $@
