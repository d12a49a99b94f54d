RASA := launch/with-env rasa
ASR := launch/with-env asr
LINGVO := launch/with-env lingvo
SPEECH := --config-path ../config.yml.j2 --datadir . --dataset-type slice
ENVIRONMENTS := environment-rasa environment-asr environment-lingvo
# The longest come first, so that both lanes end together.
SUITES := suite-rasa suite-keras-3 suite-speech suite-keras-2 suite-launch suite-lingvo
# These run on both Keras versions.
LIBRARY := $(addprefix tests/,batching cluster data_parallel examples kernels loop optimizers pipeline \
	releases snapshots util)
PYTEST = pytest -q --durations 5 -m "$(CHOICE)"
export RASA_TELEMETRY_ENABLED := false
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo demo-asr test test-all test-quick $(SUITES) lint environments $(ENVIRONMENTS)

demo:
	cd examples/assistant && ../../$(RASA) horovodrun -np 2 rasa train --fixed-model-name demo
	cd examples/assistant && ../../$(RASA) python chat.py models/demo.tar.gz 2>models/chat.log

demo-asr:
	rm -rf examples/speech/run
	$(ASR) python examples/speech/make_clips.py examples/speech/run
	cd examples/speech/run && ../../../$(ASR) horovodrun -np 2 tensorflow_asr train $(SPEECH) --modeldir .
	cd examples/speech/run && ../../../$(ASR) tensorflow_asr test $(SPEECH) --h5 last.weights.h5 --outputdir . >test.log
	cut -f 1-3 examples/speech/run/test-last.weights.tsv

# Two suites at a time, since most tests leave a core idle.
test: CHOICE := not thorough
test test-all: environments
	$(MAKE) lint
	$(MAKE) --jobs 2 --keep-going --output-sync $(SUITES) CHOICE="$(CHOICE)"

environments:
	launch/envs/system-packages
	$(MAKE) --jobs 3 --output-sync $(ENVIRONMENTS)

# Where PYTHONDONTWRITEBYTECODE is set, every rank would otherwise compile the package again.
$(ENVIRONMENTS): environment-%:
	launch/with-env $* python -m compileall -q hvd_rasa

suite-rasa:
	$(RASA) $(PYTEST) tests/frameworks/rasa

suite-speech:
	$(ASR) $(PYTEST) tests/frameworks/asr

suite-lingvo:
	$(LINGVO) $(PYTEST) tests/frameworks/lingvo

suite-launch:
	$(RASA) $(PYTEST) tests/run tests/launch tests/benchmarks

suite-keras-2:
	$(RASA) $(PYTEST) $(if $(CHOICE),-m "$(CHOICE) and not one_stack") $(LIBRARY)

suite-keras-3:
	$(ASR) $(PYTEST) $(LIBRARY)

test-quick:
	$(RASA) pytest -q -m "not slow" $(LIBRARY) tests/run tests/frameworks/rasa

lint:
	$(RASA) ruff check .
	$(RASA) ruff format --check .
	$(RASA) mypy
	$(RASA) lint-imports --no-cache
