# A thin front for the CMake presets; see docs/building.md. It keeps to GNU make 3.81.

MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT = What is the capital of France?

# These reach the recipe through the environment, so that quotes and dollars in them are kept.
unexport MODEL PROMPT
run: export PD_MODEL := $(value MODEL)
run: export PD_PROMPT := $(value PROMPT)
export CMAKE_FLAGS JOBS

SETUP = bash scripts/setup.sh
BUILD = bash scripts/build.sh
CTEST = .deps/env/bin/ctest $(CTEST_FLAGS) --parallel $(JOBS)
# Keeps the user's own Python packages out of the pinned environment.
PYTHON = PYTHONNOUSERSITE=1 PYTHONPATH= .deps/oracles/bin/python

.PHONY: pd-engine run test test-asan test-tsan test-oracles fixtures lint format lock \
	cuda-toolkit clean
.NOTPARALLEL:

pd-engine:
	@$(BUILD) release pd-engine

run: pd-engine
	@build/bin/pd-engine run "$$PD_MODEL" "$$PD_PROMPT" --prefill cpu:0 --decode cpu:1 --temperature 0

test:
	@$(BUILD) release pd-engine tests
	$(CTEST) --preset release

test-asan test-tsan: test-%:
	@$(BUILD) $* pd-engine tests
	$(CTEST) --preset $*

test-oracles: pd-engine
	@$(SETUP) oracles
	$(PYTHON) -m pytest tests/oracles $(PYTEST_FLAGS)

fixtures:
	@$(SETUP) oracles
	@for script in $(sort $(wildcard tests/oracles/make_*_fixtures.py)); do \
	  echo "$$script" && $(PYTHON) "$$script" || exit; \
	done

lint:
	@bash scripts/lint.sh

format:
	@bash scripts/lint.sh --fix

lock:
	@$(SETUP) --lock build lint oracles

cuda-toolkit:
	@$(SETUP) cuda
	@echo "The CUDA toolkit is in .deps/cuda; the next make will find it."

clean:
	rm -rf build
