# Every target sets up what it needs, in a virtual environment under $(VENV).
PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?= -n auto --maxprocesses 4
BIN := $(VENV)/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
apt_install = { $(SUDO) apt-get update && $(SUDO) apt-get install -y --no-install-recommends $(1); }

.PHONY: help demo test lint notebooks clean
.PRECIOUS: $(VENV)/.with-%

help:
	@echo "make demo       run a whole network and a quantized product beside plain JAX"
	@echo "make test       run the tests, but for the slow ones"
	@echo "make lint       run ruff and mypy"
	@echo "make notebooks  run the notebooks and store their outputs (downloads three models, 670 MB)"
	@echo "make clean      remove the virtual environment and build products"

demo: $(VENV)/.with-pocl
	$(BIN)/jaxgemm bench demo

test: $(VENV)/.with-pocl $(VENV)/.with-tests
	$(BIN)/pytest --require opencl -m "not slow" $(PYTEST_ARGS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

notebooks: $(VENV)/.with-pocl $(VENV)/.with-notebooks
	$(BIN)/python notebooks/execute.py --store

clean:
	rm -rf $(VENV) build dist *.egg-info

$(BIN)/pip:
	@$(PYTHON) -c "import ensurepip" || $(call apt_install,python3-venv)
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	@touch $@

# PoCL links each kernel with ld. It has a wheel for x86-64 only; elsewhere Debian's package serves.
$(VENV)/.with-pocl: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[pocl]"
	@command -v ld >/dev/null || $(call apt_install,binutils)
	@$(BIN)/pip show --quiet pocl-binary-distribution 2>/dev/null \
		|| test -e /etc/OpenCL/vendors/pocl.icd || test "$$(uname)" != Linux \
		|| $(call apt_install,pocl-opencl-icd)
	@touch $@
