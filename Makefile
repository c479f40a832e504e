# Every target sets up what it needs under .venvs/. JAX=oldest or JAX=newest picks the version.
JAX ?= newest

PYTHON_oldest := 3.11
PYTHON_newest := 3.12
PIN_oldest := jax==0.10.2 jaxlib==0.10.2
PIN_newest := --upgrade-package jax --upgrade-package jaxlib

EXTRAS_demo := html,replay
EXTRAS_bench := html,replay
EXTRAS_test := html,prometheus,replay,tensorboard,wandb

UV := .venvs/uv/bin/uv
APT := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get
BIN := .venvs/$(JAX)/bin

# pyenv hides the versions that are not selected; ask it where this one is. Otherwise uv finds or
# downloads it.
INTERPRETER = $(or $(shell pyenv prefix $(PYTHON_$(JAX)) 2>/dev/null),$(PYTHON_$(JAX)))

.PHONY: demo test lint programs bench clean
.PRECIOUS: .venvs/$(JAX)/.has-%

demo: .venvs/$(JAX)/.has-demo
	$(BIN)/python examples/digits.py

test: lint programs
	$(BIN)/pytest -n 2 $(PYTEST_ARGS)

lint: .venvs/$(JAX)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests drive a real Prometheus and a real browser. Off Debian, put them on PATH yourself.
programs:
	@for program in prometheus promtool chromium; do command -v $$program >/dev/null || missing=1; done; \
	if [ -n "$$missing" ]; then \
		$(APT) update -qq && $(APT) install -qq -y --no-install-recommends prometheus chromium; \
	fi

bench: .venvs/$(JAX)/.has-bench
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

clean:
	rm -rf .venvs

$(UV):
	python3 -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv

$(BIN)/python: | $(UV)
	$(UV) venv --quiet --python $(INTERPRETER) .venvs/$(JAX)

.venvs/$(JAX)/.has-%: pyproject.toml | $(BIN)/python
	$(UV) pip install --quiet --python $(BIN)/python --editable '.[$(EXTRAS_$*)]' --group $* \
		$(PIN_$(JAX))
	touch $@
