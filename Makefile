PYTHON ?= python3
BIN := .venv/bin
IS_RECENT := import sys; sys.exit(sys.version_info < (3, 15))
NEEDED := C&W Explorer needs Python 3.15 or later. Name one, as in: make run PYTHON=python3.15

.PHONY: run test test-slow gpu

run: .venv/mobilenet.done
	$(BIN)/python -m cw_core app

test: .venv/requirements-dev.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	command -v chromium || $(BIN)/playwright install chromium
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m 'not slow'

test-slow: .venv/requirements-dev.done
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m slow

# In the current environment. All but the last line needs only torch, numpy, safetensors and pytest.
gpu: export CW_DEVICE ?= cuda
gpu:
	$(PYTHON) -m pytest tests/attacks/test_devices.py
	$(PYTHON) -m benchmarks.libraries mnist mnist-distilled-100 cifar10
	$(PYTHON) -m pytest tests/pages/test_lessons.py tests/pages/test_defences.py

# The app opens on a photo if it has MobileNet. It is tried once, so that no later start waits.
.venv/mobilenet.done: .venv/requirements.done
	$(BIN)/python -m cw_core fetch --model imagenet-mobilenet || echo "Going on without MobileNet."
	touch $@

.venv/%.done: %.txt requirements.txt | $(BIN)/pip
	@$(BIN)/python -c '$(IS_RECENT)' || { echo "Delete .venv, as its Python is too old. $(NEEDED)" >&2; exit 1; }
	$(BIN)/pip install -r $<
	touch $@

# A .venv that fails half-way is removed, or the next run would take it for a good one.
$(BIN)/pip:
	@$(PYTHON) -c '$(IS_RECENT)' || { echo "$(NEEDED)" >&2; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }
