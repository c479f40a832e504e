# Every target sets up what it needs under .venvs/, with the versions in constraints.txt.
# JAX=oldest picks the oldest jax that is supported. JAX=newest takes the latest release, and leaves
# out the tests that need a framework, since those lag behind it.
JAX ?= pinned

PYTHON_oldest := 3.11
PYTHON_pinned := 3.12
PYTHON_newest := 3.12
UPGRADE_newest := jax jaxlib
SELECT_newest := --ignore tests/frameworks -m 'not framework'

EXTRAS_demo := fixes,html,replay
EXTRAS_bench := fixes,html,replay
EXTRAS_test := fixes,html,prometheus,remote,replay,tensorboard,wandb

UV := .venvs/uv/bin/uv
APT := $(if $(filter 0,$(shell id -u)),,sudo) env DEBIAN_FRONTEND=noninteractive apt-get
BIN := .venvs/$(JAX)/bin
# Where Python may not write bytecode, each of the tests' subprocesses would compile JAX again.
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python

# pyenv hides the versions that are not selected; ask it where this one is. Otherwise uv finds or
# downloads it.
interpreter = $(or $(shell pyenv prefix $(PYTHON_$1) 2>/dev/null),$(PYTHON_$1))

.PHONY: demo check test lint programs bench bench-h100 test-h100 device pins clean
.PRECIOUS: .venvs/$(JAX)/.has-%

demo: .venvs/$(JAX)/.has-demo
	$(BIN)/python examples/digits.py

# The quick tests: no framework, subprocess, browser or download.
check: lint
	$(BIN)/pytest -n 2 --ignore tests/frameworks -m 'not (slow or framework)' $(PYTEST_ARGS)

test: lint programs $(if $(filter pinned-Linux,$(JAX)-$(shell uname)),test-h100)
	$(BIN)/pytest -n 2 $(SELECT_$(JAX)) $(PYTEST_ARGS)

lint: .venvs/$(JAX)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests drive a real Prometheus and a real browser. Off Debian, put them on PATH yourself.
programs:
	@for program in prometheus promtool chromium patch; do command -v $$program >/dev/null || missing=1; done; \
	if [ -n "$$missing" ]; then \
		$(APT) update -qq && $(APT) install -qq -y --no-install-recommends prometheus chromium patch; \
	fi

bench: .venvs/$(JAX)/.has-bench
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

# These compile for an H100, and need none. With XLA's GPU plugin in it, their environment would have
# every other test look for a driver.
bench-h100: .venvs/h100/.ready
	.venvs/h100/bin/python -m benchmarks.h100 $(BENCH_ARGS)

test-h100: .venvs/h100/.ready
	JAX_PLATFORMS=cpu .venvs/h100/bin/pytest tests/h100/*.py

.venvs/h100/.ready: pyproject.toml constraints.txt | $(UV)
	$(UV) venv --quiet --clear --python $(call interpreter,pinned) .venvs/h100
	$(UV) pip install --quiet --compile-bytecode --python .venvs/h100/bin/python --editable . \
		--group h100 --constraint constraints.txt --build-constraint constraints.txt
	touch $@

# An accelerator's jax is the machine's own, so this uses $(PYTHON) if that has what is needed.
PYTHON ?= python3
HAS_JAX = $(shell $(PYTHON) -c 'import flax, jax, optax, structlog' 2>/dev/null && echo yes)

device:
	$(if $(HAS_JAX),,$(MAKE) .venvs/$(JAX)/.has-demo)
	python=$(if $(HAS_JAX),$(PYTHON),$(BIN)/python); \
	$$python -m unittest -v tests/frameworks/test_on_device.py && \
	$$python -m benchmarks --parts overhead --seconds 40 --no-plot --out benchmarks/results/device \
		--workloads tiny 'state-heavy, donated' 'sleeping loader, donated' \
		--contenders watch lag=1 'skip, lag=1' optax.apply_if_finite

# Moves every pin to its latest release, as far as the `jax` group in pyproject.toml allows.
pins: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --python-version $(PYTHON_oldest) --no-annotate \
		--custom-compile-command 'make pins' --all-extras --group test --group jax --group h100 pyproject.toml \
		--output-file constraints.txt

clean:
	rm -rf .venvs

$(UV):
	python3 -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet --constraint constraints.txt uv

$(BIN)/python: | $(UV)
	$(UV) venv --quiet --python $(call interpreter,$(JAX)) .venvs/$(JAX)

.venvs/$(JAX)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$(EXTRAS_$*)]' --group $* \
		--constraint constraints.txt --build-constraint constraints.txt
	$(if $(UPGRADE_$(JAX)),$(INSTALL) \
		$(foreach name,$(UPGRADE_$(JAX)),--upgrade-package $(name) $(name)))
	touch $@
