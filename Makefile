PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint bench proto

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

test: setup
	$(BIN)/pytest

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

bench: setup
	$(BIN)/kvspan bench

# The stubs are committed. They register as kvspan/proto/router.proto, which no other package does.
proto: setup
	mkdir -p build/stubs
	$(BIN)/python -m grpc_tools.protoc -Ikvspan/proto=proto kvspan/proto/router.proto \
		--python_out=build/stubs --pyi_out=build/stubs --grpc_python_out=build/stubs
	for stub in router_pb2.py router_pb2.pyi router_pb2_grpc.py; do \
		sed 's/^from kvspan.proto import/from . import/' build/stubs/kvspan/proto/$$stub > proto/$$stub; \
	done
	rm -r build/stubs
