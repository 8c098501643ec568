PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench gpu-check proto

setup: .venv/installed

# torch goes first, so that nixl is resolved against it. A CUDA build brings its own triton, which
# is why that is not in constraints.txt.
.venv/installed: pyproject.toml constraints.txt Makefile
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt torch
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install triton==3.7.1
	$(BIN)/pip install -c constraints.txt -e '.[dev,ucx]'
	touch $@

demo: setup
	$(BIN)/kvspan demo

# More processes than two cores, since tests of deployments spend much of their time waiting.
# They start many processes, each of which would compile the source if bytecode is not written.
test: setup
	$(BIN)/python -m compileall -q -x '/\.venv/|/build/' .
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

bench: setup
	$(BIN)/kvspan bench

# It installs nothing, so without a .venv any PYTHON that has a CUDA torch will do.
# CONFIG=path/to/config.json names the model to benchmark.
gpu-check:
	path=$$(mktemp -d) && trap 'rm -r "$$path"' EXIT && ln -s "$(CURDIR)" "$$path/kvspan" && \
	PYTHONPATH="$$path" $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -P -m kvspan.bench.gpu.check $(if $(CONFIG),"$(CONFIG)")

# The stubs are committed. They register under kvspan/proto/, which no other package does.
proto: setup
	mkdir -p build/stubs
	$(BIN)/python -m grpc_tools.protoc -Ikvspan/proto=proto $(addprefix kvspan/,$(wildcard proto/*.proto)) \
		--python_out=build/stubs --pyi_out=build/stubs --grpc_python_out=build/stubs
	for stub in build/stubs/kvspan/proto/*; do \
		sed 's/^from kvspan.proto import/from . import/' $$stub > proto/$${stub##*/}; \
	done
	rm -r build/stubs
