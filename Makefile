PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test lint
.DELETE_ON_ERROR:

demo: $(VENV)/.installed
	@PATH="$(abspath $(BIN)):$$PATH" $(BIN)/sqlcbir demo
	@echo "To use the sqlcbir command in this shell, first run: . $(BIN)/activate"

# Many tests start a process, which without bytecode would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# The kernels are compiled first, or each worker would compile them. If that fails, a test reports the cause.
# There is one worker per core, so further BLAS threads would only compete with them.
# glibc would return the memory of each decoded image to the kernel, and fault it in again for the next.
test: export GLIBC_TUNABLES = glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456
test: $(VENV)/.installed-test
	-$(BIN)/sqlcbir compile
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# Most modules of the extras are never imported, so they are not compiled in advance.
$(VENV)/.installed-%: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	@touch $@
