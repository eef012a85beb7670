BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: setup demo test drill lint benchmark compare gpu

setup: .venv/.installed

# The build back end is installed first, so that it too comes at the version in constraints.txt.
.venv/.installed: pyproject.toml constraints.txt .python-version
	@infra/make_venv.sh $(PYTHON)
	@echo "Installing into .venv. The first time takes a few minutes."
	$(INSTALL) --upgrade pip hatchling editables
	$(INSTALL) --no-build-isolation --editable '.[test]'
	touch $@

demo: setup
	$(BIN)/satdet demo

test: setup
	$(BIN)/pytest

# What takes too long for `make test`: the autoscaler's jobs, and faults on two hosts. It needs root.
drill: setup
	$(BIN)/pytest -m drill --numprocesses 0
	$(BIN)/python -m infra.drill

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: setup
	$(BIN)/python -m benchmarks.training

# Beside ultralytics, on a data set in the YOLO layout: make compare DATA=airports
compare: setup
	$(INSTALL) --no-build-isolation --editable '.[test,peer]'
	$(BIN)/python -m benchmarks.accuracy "$(DATA)"
	$(BIN)/python -m benchmarks.throughput "$(DATA)"

# The CUDA tests and every GPU benchmark beside the peers, within ten minutes. It installs nothing: see docs/performance.md.
gpu:
	$(or $(PYTHON),$(wildcard $(BIN)/python),python3) -m benchmarks.gpu $(if $(DATA),--data "$(DATA)") $(OPTIONS)
