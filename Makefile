RASA := launch/with-env rasa
ASR := launch/with-env asr
SPEECH := --config-path ../config.yml.j2 --datadir . --dataset-type slice
export RASA_TELEMETRY_ENABLED := false

.PHONY: demo demo-asr test test-all test-rasa test-asr test-quick lint

demo:
	cd examples/assistant && ../../$(RASA) horovodrun -np 2 rasa train --fixed-model-name demo
	cd examples/assistant && ../../$(RASA) python -W ignore chat.py models/demo.tar.gz

demo-asr:
	rm -rf examples/speech/run
	$(ASR) python examples/speech/make_clips.py examples/speech/run
	cd examples/speech/run && ../../../$(ASR) horovodrun -np 2 tensorflow_asr train $(SPEECH) --modeldir .
	cd examples/speech/run && ../../../$(ASR) tensorflow_asr test $(SPEECH) --h5 last.weights.h5 --outputdir . >test.log
	cut -f 1-3 examples/speech/run/test-last.weights.tsv

# The two stacks run side by side, since most tests leave a core idle.
test: CHOICE := not thorough
test test-all: lint
	$(MAKE) --jobs 2 --keep-going --output-sync test-rasa test-asr CHOICE="$(CHOICE)"

test-rasa:
	$(RASA) pytest -q --durations 8 -m "$(CHOICE)" tests/core tests/keras_api tests/rasa_host

test-asr:
	$(ASR) pytest -q --durations 8 -m "$(CHOICE)" tests/core tests/keras_api tests/speech_host

test-quick:
	$(RASA) pytest -q -m "not slow" tests/core tests/keras_api tests/rasa_host

lint:
	$(RASA) ruff check .
	$(RASA) ruff format --check .
	$(RASA) mypy
	$(RASA) lint-imports --no-cache
