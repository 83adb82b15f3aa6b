PYTHON ?= python3
VENV ?= .venv
# Engines get environments of their own, outside the checkout.
ENGINES ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/rollout
BIN = $(VENV)/bin

.PHONY: install demo lint test test-vllm test-sglang test-faults test-chaos test-trainers test-docs test-browser
.PHONY: benchmark-client benchmark-vllm benchmark-trl

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/rollout train quickstart $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest $(ARGS)

test-vllm: install
	PYTHON=$(PYTHON) sh tests/environments/vllm.sh $(ENGINES)/vllm
	ROLLOUT_VLLM_PYTHON=$(ENGINES)/vllm/bin/python $(BIN)/pytest -m vllm $(ARGS)

test-sglang: install
	PYTHON=$(PYTHON) sh tests/environments/sglang.sh $(ENGINES)/sglang
	ROLLOUT_SGLANG_PYTHON=$(ENGINES)/sglang/bin/python $(BIN)/pytest -m sglang $(ARGS)

test-trainers: install
	sh tests/environments/trainers.sh $(BIN)/python $(VENV)/trainers
	$(VENV)/trainers/bin/python -m pytest -m trainers $(ARGS)

test-docs: install
	sh tests/environments/trainers.sh $(BIN)/python $(VENV)/trainers
	$(VENV)/trainers/bin/python -m pytest -m docs $(ARGS)

test-browser: install
	sh tests/environments/browser.sh $(BIN)/python
	$(BIN)/pytest -m browser tests/rollout_cli/viewer $(ARGS)

test-faults: install
	$(BIN)/pytest -m faults $(ARGS)

test-chaos: install
	$(BIN)/pytest -m chaos -rP --timeout 1800 $(ARGS)

# The peer is installed apart, and without its own requirements, which are a whole trainer's.
$(ENGINES)/peers/.installed: | install
	$(BIN)/pip install --quiet --upgrade --target $(@D) --no-deps --ignore-requires-python skyrl==0.4.0
	$(BIN)/pip install --quiet --upgrade --target $(@D) httpx orjson pybase64 loguru cloudpathlib
	touch $@

benchmark-client: $(ENGINES)/peers/.installed
	$(BIN)/python -m benchmarks.client_cost --peers $(ENGINES)/peers $(ARGS)

benchmark-trl: install
	sh tests/environments/trainers.sh $(BIN)/python $(VENV)/trainers
	$(VENV)/trainers/bin/python -m benchmarks.trl_step $(ARGS)

benchmark-vllm: install
	PYTHON=$(PYTHON) sh tests/environments/vllm.sh $(ENGINES)/vllm
	$(BIN)/python -m benchmarks.vllm_server_cost --python $(ENGINES)/vllm/bin/python $(ARGS)
