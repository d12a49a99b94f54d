RASA := launch/with-env rasa
ASR := launch/with-env asr
SPEECH := --config-path ../config.yml.j2 --datadir . --dataset-type slice
SUITES := suite-rasa suite-speech suite-keras-3 suite-lingvo suite-keras-2 suite-clusters
PYTEST = pytest -q --durations 5 -m "$(CHOICE)"
export RASA_TELEMETRY_ENABLED := false
export TF_CPP_MIN_LOG_LEVEL ?= 3

.PHONY: demo demo-asr test test-all test-quick $(SUITES) lint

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
test test-all: lint
	$(MAKE) --jobs 2 --keep-going --output-sync $(SUITES) CHOICE="$(CHOICE)"

suite-rasa:
	$(RASA) $(PYTEST) tests/rasa_host

suite-speech:
	$(ASR) $(PYTEST) tests/speech_host

suite-lingvo:
	launch/with-env lingvo $(PYTEST) tests/lingvo_host

suite-clusters:
	$(RASA) $(PYTEST) tests/clusters

suite-keras-2:
	$(RASA) $(PYTEST) $(if $(CHOICE),-m "$(CHOICE) and not one_stack") tests/core tests/keras_api

suite-keras-3:
	$(ASR) $(PYTEST) tests/core tests/keras_api

test-quick:
	$(RASA) pytest -q -m "not slow" tests/core tests/keras_api tests/rasa_host

lint:
	$(RASA) ruff check .
	$(RASA) ruff format --check .
	$(RASA) mypy
	$(RASA) lint-imports --no-cache
