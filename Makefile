PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda
BIN := $(VENV)/bin

.PHONY: demo test lint benchmark gpu

demo: $(VENV)/ready  ## Train SAC and HCSAC on delayed Pendulum, and save demo.png
	$(BIN)/python examples/demo.py

test: $(VENV)/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/ready
	$(BIN)/pip install --constraint constraints.txt --editable '.[benchmark]'
	$(BIN)/python -m benchmarks

gpu: $(VENV)/ready  ## Run the device tests and the main benchmark on a GPU; DEVICE=mps selects Apple's
	$(BIN)/pytest tests/test_devices.py
	$(BIN)/python -m benchmarks main --device $(DEVICE)

$(VENV)/ready: setup.cfg constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
