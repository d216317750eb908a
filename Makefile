PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
NATIVE := $(VENV)/.native
LAYERS := protos core native links collectives server client deploy
TREE := build/tree
# Many tests mostly wait for other processes.
TWO_AT_ONCE := --numprocesses 2 --dist loadfile
FAULTS ?= 200
SEED ?= 1
# The newest Python for which all our dependencies have wheels.
CONDA_PYTHON_VERSION ?= 3.15
# What other environments run: the tests that lean most on Python itself, on NumPy, or on another dependency.
PORTABILITY_TESTS := tests/core tests/docs/test_samples.py \
	$(addprefix tests/collectives/,calls/test_arguments.py calls/test_calls.py calls/test_reduction_bits.py \
		generations/test_generations.py messages/test_messages.py messages/test_interrupted_messages.py \
		state/test_lost_processes.py state/test_open_files.py transports/test_shared_arrays.py) \
	$(addprefix tests/client/,checkpoint/test_trees.py functions/test_function.py functions/test_captured_tensors.py \
		functions/test_numbers_and_lengths.py gradients/test_leaving_the_tape.py observe/test_monitoring.py \
		tensors/test_call_sites.py tensors/test_tensor.py) \
	$(addprefix tests/server/,test_server.py rpc/test_tls.py rpc/test_encryption.py worker/test_memory_limit.py) \
	$(addprefix tests/deploy/,launch/test_launcher.py test_status.py)

.PHONY: setup test test-slow test-portable test-interop test-conda test-lower-bounds chaos fuzz tsan demo bench growth lint codes protos protos-check

# The native module is for Linux only. An editable install compiles no bytecode, and where Python is told to write
# none, every worker would compile the package as it starts.
setup: $(INSTALLED) $(if $(filter Linux,$(shell uname)),$(NATIVE))
	@$(BIN)/python -m compileall -q api $(LAYERS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[test,dev,examples,checkpoint]'
	@touch $@

# The extension is optional, so setup.py succeeds even when it does not compile. The move then fails.
$(NATIVE): $(INSTALLED) setup.py $(wildcard native/*.[ch] native/*/*.[ch])
	rm -rf build/native
	$(BIN)/python setup.py --quiet build_ext --build-lib build/native --build-temp build/native/objects
	mv build/native/eagermesh/native/extension.*.so native/
	@touch $@

test: setup
	$(BIN)/python -m pytest -m 'not slow and not interop' $(TWO_AT_ONCE)

test-slow: setup
	$(BIN)/python -m pytest -m 'slow and not crowd and not interop' $(TWO_AT_ONCE)
	$(BIN)/python -m pytest -m crowd

# The tests of collectives and remote ops again, on the Python that serves where there is no C compiler.
test-portable: setup
	PYTHONPATH=$(CURDIR)/tests/support/without_native $(BIN)/python -m pytest -m 'not slow and not interop' \
		$(TWO_AT_ONCE) tests/collectives tests/links tests/server/worker tests/client/devices tests/client/contexts \
		tests/client/tensors/test_call_sites.py tests/client/functions/test_lockstep.py tests/core/catalog/test_table.py

$(VENV)/.interop: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[interop]'
	@touch $@

# TensorFlow and the MPIs get environments of their own, under BENCH_PEERS.
test-interop: setup $(VENV)/.interop
	$(BIN)/python -m pytest -m interop $(TWO_AT_ONCE)

# $(1) is a new environment, into which the project is installed as a user would, and $(2) are options for pip.
# It is built from a copy, so that nothing that was compiled for another environment can get in.
define test_installed
	mkdir $(1)/source
	cp -R api $(LAYERS) pyproject.toml setup.py MANIFEST.in README.md LICENSE $(1)/source
	$(1)/bin/python -m pip install --quiet --disable-pip-version-check $(2) './$(1)/source[test,checkpoint]'
	$(1)/bin/python -c 'import eagermesh.native.extension'
	$(1)/bin/python -m pytest -m 'not slow and not interop' $(TWO_AT_ONCE) $(PORTABILITY_TESTS)
endef

# conda-forge builds Python against an old C library, so it lacks functions that other Pythons have.
test-conda:
	@command -v micromamba >/dev/null || { echo "make $@ needs micromamba on the PATH; install it first" >&2; exit 1; }
	rm -rf build/conda
	micromamba create --quiet --yes --prefix $(CURDIR)/build/conda --override-channels --channel conda-forge \
		python=$(CONDA_PYTHON_VERSION) pip
	$(call test_installed,build/conda)

# PYTHON must be the oldest that we support, since old releases of our dependencies have no wheels for newer ones.
test-lower-bounds:
	$(PYTHON) -m venv --clear build/lower-bounds
	$(PYTHON) .ci/lower_bounds.py >build/lower-bounds/constraints.txt
	$(call test_installed,build/lower-bounds,--constraint build/lower-bounds/constraints.txt)

# Kills, freezes and partitions real processes. Partitions need the right to make network namespaces.
chaos: setup
	$(BIN)/python -m tests.chaos --faults $(FAULTS) --seed $(SEED)

# Builds a copy of the native module with ASan and UBSan.
fuzz: setup
	$(BIN)/python -m tests.fuzz

# Runs the collectives' tests whose ranks are threads, on a copy of the native module that is built with TSan.
tsan: setup
	$(BIN)/python -m tests.fuzz.races

demo: setup
	$(BIN)/eagermesh run -n 4 examples/data_parallel.py
	$(BIN)/python examples/one_client.py

# PARTS chooses what to measure, and BENCH_PEERS where the other libraries are installed.
bench: setup
	$(BIN)/python -m benchmarks.compare $(PARTS)

# How the time and memory of each call grow when its input is ten times the size.
growth: setup
	$(BIN)/python -m benchmarks.growth

# mypy and import-linter do not follow package-dir, so they get the installed layout as symlinks.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@rm -rf $(TREE) && mkdir -p $(TREE)/eagermesh
	@ln -s $(addprefix ../../../,$(LAYERS) $(wildcard api/*.py) api/py.typed) $(TREE)/eagermesh/
	cd $(TREE) && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../mypy --package eagermesh
	cd $(TREE) && ../../$(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

codes: $(INSTALLED)
	$(BIN)/python -m eagermesh.native.codes >native/codes.h

# The generator installs its own tools, under build/.
protos: | $(BIN)/python
	$(BIN)/python protos/generate.py

protos-check: | $(BIN)/python
	$(BIN)/python protos/generate.py --check
