# Everything is installed inside this folder: uv in .tools if it is missing, the rest in .venv.
PYTHON ?= python3
UV := $(shell command -v uv >/dev/null 2>&1 && uv --version >/dev/null 2>&1 && echo uv || echo .tools/bin/uv)
BIN := .venv/bin
PACKAGES := .venv/lib/python*/site-packages

# Extras to add, as in `make install EXTRAS=cuda`. Later installs keep them. uv picks a Python that pyproject.toml admits.
EXTRAS ?=

# The public scans of docs/benchmarks.md, and the stages to run. If empty: all for bench, and those that fit
# ten minutes for bench-gpu.
DATA ?= $(SEGTRIAL_TEST_DATA)
STAGES ?=

.PHONY: install demo test test-long test-all lint bench bench-gpu

install: $(filter .tools/%,$(UV))
	$(UV) sync --locked --inexact $(addprefix --extra ,$(EXTRAS))
	@# An inexact sync leaves an earlier onnxruntime in place, and that owns the same files as onnxruntime-gpu.
	@if ls -d $(PACKAGES)/onnxruntime-*.dist-info $(PACKAGES)/onnxruntime_gpu-*.dist-info >/dev/null 2>&1; then \
		$(UV) pip uninstall --python $(BIN)/python onnxruntime onnxruntime-gpu && $(UV) sync --locked --inexact; \
	fi

.tools/bin/uv:
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet uv

demo: install
	$(BIN)/segtrial demo

# The tests start many processes, and each would compile the source anew where Python may not write bytecode.
test: SELECTED = -m "not long"
test-long: SELECTED = -m long
test test-long test-all: install
	$(BIN)/python -m compileall -q segtrial
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(SELECTED)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.bench/installed: benchmarks/versus/requirements.txt
	$(PYTHON) -m venv .bench/venv
	.bench/venv/bin/python -m pip install --quiet -r $<
	touch $@

bench: install .bench/installed
	@test -d "$(DATA)" || { echo "Give DATA=FOLDER, with the scans that docs/benchmarks.md lists."; exit 2; }
	$(BIN)/python -m benchmarks.versus .bench/venv/bin/python "$(DATA)" .bench/scratch $(STAGES)
ifeq ($(STAGES),)
	$(BIN)/python -m benchmarks.overhead "$(DATA)/Task04_Hippocampus"
	$(BIN)/python -m benchmarks.ablation .bench/scratch/abdomens/cases.csv .bench/scratch/models/abdomens
endif

bench-gpu: override EXTRAS += cuda
bench-gpu: install .bench/installed
	@test -d "$(DATA)" || { echo "Give DATA=FOLDER, with the scans that docs/benchmarks.md lists."; exit 2; }
	$(BIN)/python -m benchmarks.gpu .bench/venv/bin/python "$(DATA)" .bench/scratch $(STAGES)
