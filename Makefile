PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test devices lint clean

demo: .venv/tosa.installed
	mkdir -p build
	$(BIN)/bridge convert models/digits_int8.tosa --from tosa --to ncnn -o build/

test: .venv/dev.installed
	$(BIN)/pytest -q -n auto

# ncnn on Arm, on Vulkan and in its oldest release. The stand-ins need x86-64 Debian 12 and Python 3.11.
devices: .venv/dev.installed build/devices/ready
	BRIDGE_DEVICES=build/devices/bin $(BIN)/pytest -q tests/devices

build/devices/ready: tests/devices/set-up
	tests/devices/set-up $(@D)
	touch $@

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv build

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The name before .installed is the extra to install.
.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch $@
