PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: test test-all lint demo bench docs

# The workers fill the cores, so a thread that spins only holds another up.
test test-all: export OMP_WAIT_POLICY := passive
test: SELECTION := -m 'not long'
# The tests start a hundred processes, each of which would compile the sources where Python may not
# write bytecode by itself.
test test-all: lint
	$(BIN)/python -m compileall -q mlirfuse
	$(BIN)/lit --succinct --verbose --workers 2 tests
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal $(SELECTION)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

# For example: make bench ARGS="--device cuda --suite all"
bench: $(INSTALLED)
	$(BIN)/python benchmarks/compare.py $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[cuda,dev]'
	touch $@
