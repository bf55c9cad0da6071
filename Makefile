PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-exhaustive lint extension test-extension

demo: .venv/.installed
	$(BIN)/optdsl show examples/cautious.opt
	$(BIN)/optdsl check examples/cautious.opt
	$(BIN)/optdsl train examples/cautious.opt

test: .venv/.installed-dev
	$(BIN)/python -m pytest -n auto

# To select backends, pass ARGS="tests/library --backend native,mlx".
test-exhaustive: .venv/.installed-dev
	$(BIN)/python -m pytest -n auto -m exhaustive $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/optdsl format --check optdsl examples benchmarks tests/conformance
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

extension:
	cd editors/vscode && npm ci --no-audit --no-fund && npm run package

test-extension: extension .venv/.installed-dev
	cd editors/vscode && OPTDSL_PYTHON="$(CURDIR)/$(BIN)/python" npm test

# pip is the last thing that `venv` makes, so a set-up that failed half way is done again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || { \
		echo "optdsl needs Python 3.15 or later, and $(PYTHON) is not that." >&2; \
		echo "Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.15" >&2; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable .
	@touch $@

# On Linux, PyPI's PyTorch is a CUDA build of 3 GB. The second command installs that build only if
# the index of the CPU build is unreachable.
.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	-$(BIN)/python -m pip install --quiet --disable-pip-version-check --retries 1 torch \
		--index-url https://download.pytorch.org/whl/cpu
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/.installed
