ifeq ($(OS),Windows_NT)
PYTHON ?= python
SCRIPTS := Scripts
else
# The version in .python-version if it is installed, since every dependency has a build for it.
PINNED := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED) -c "" 2>/dev/null && echo $(PINNED) || echo python3)
SCRIPTS := bin
endif

# If .venv holds another version than PYTHON's, PYTHON gets its own directory, such as .venv-3.15.
PRINT_VERSION := -c "import sys; print(*sys.version_info[:2], sep='.')"
VERSION := $(shell $(PYTHON) $(PRINT_VERSION))
VENV_VERSION := $(if $(wildcard .venv/pyvenv.cfg),$(shell .venv/$(SCRIPTS)/python $(PRINT_VERSION)),$(VERSION))
VENV := $(if $(filter $(VERSION),$(VENV_VERSION)),.venv,.venv-$(VERSION))
BIN := $(VENV)/$(SCRIPTS)
RUN := runs/demo

.PHONY: demo test

demo: $(VENV)/installed
	$(BIN)/gon train --out $(RUN) --resume
	$(BIN)/gon reconstruct $(RUN) --out $(RUN)/reconstructions.png
	$(BIN)/gon interpolate $(RUN) --out $(RUN)/interpolations.png
	$(BIN)/gon interpolate $(RUN) --loop --out $(RUN)/interpolations.gif
	$(BIN)/gon sample $(RUN) --out $(RUN)/samples.png

test: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c "import sys; sys.version_info < (3, 14) and sys.exit('gon needs Python 3.14 or later; set PYTHON to one')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: setup.cfg | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --editable .
	echo installed > $@

$(VENV)/installed-dev: setup.cfg | $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --editable ".[dev]"
	echo installed > $@
	echo installed > $(VENV)/installed
