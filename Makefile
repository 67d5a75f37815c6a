# A thin front for the CMake presets; see docs/building.md. It keeps to GNU make 3.81.

MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT = What is the capital of France?

# These reach the recipe through the environment, so that quotes and dollars in them are kept.
unexport MODEL PROMPT
run: export PD_MODEL := $(value MODEL)
ifeq ($(origin MODEL),command line)
e2e: export PD_MODEL := $(value MODEL)
else
e2e: export PD_MODEL := TinyLlama/TinyLlama-1.1B-Chat-v1.0
endif
run: export PD_PROMPT := $(value PROMPT)
install: export PD_PREFIX := $(value PREFIX)
export CMAKE_FLAGS JOBS SPLITS

SETUP = bash scripts/setup.sh
BUILD = bash scripts/build.sh
CTEST = .deps/env/bin/ctest $(CTEST_FLAGS) --parallel $(JOBS)
# Keeps the user's own Python packages out of the pinned environment.
PYTHON = PYTHONNOUSERSITE=1 PYTHONPATH= .deps/oracles/bin/python

.PHONY: pd-engine run e2e test test-asan test-tsan test-oracles test-clients test-neon \
	check-macos fixtures install package check-package wheel check-wheel lint format lock cuda-toolkit clean
.NOTPARALLEL:

pd-engine:
	@$(BUILD) release pd-engine

run:
	@PD_QUICK=1 $(BUILD) release pd-engine
	@bash scripts/answer.sh "$$PD_MODEL" "$$PD_PROMPT" --temperature 0

e2e: pd-engine
	@bash scripts/e2e.sh "$$PD_MODEL"

install:
	@bash scripts/package.sh "$$PD_PREFIX"

package:
	@bash scripts/package.sh

check-package:
	@bash scripts/check_package.sh

wheel:
	@bash scripts/wheel.sh

check-wheel:
	@bash scripts/check_wheel.sh

test:
	@$(BUILD) release pd-engine tests
	$(CTEST) --preset release

test-asan test-tsan: test-%:
	@$(BUILD) $* pd-engine tests
	$(CTEST) --preset $*

test-oracles:
	@$(BUILD) release pd-engine coreml_predict coreml_stand_in describe_config \
	  gguf_expand grammar_walk prediction_head safetensors_expand
	@$(SETUP) oracles
	$(PYTHON) -m pytest tests/oracles $(PYTEST_FLAGS)

test-clients: pd-engine
	@$(SETUP) clients
	$(subst oracles,clients,$(PYTHON)) -m pytest tests/oracles/clients $(PYTEST_FLAGS)

test-neon:
	@bash scripts/test_neon.sh

check-macos:
	@bash scripts/check_macos.sh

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
	@$(SETUP) --lock build cross lint oracles python

cuda-toolkit:
	@$(SETUP) cuda
	@echo "The CUDA toolkit is in .deps/cuda; the next make will find it."

clean:
	rm -rf build
