RASA := launch/with-env rasa
ASR := launch/with-env asr
export RASA_TELEMETRY_ENABLED := false

.PHONY: demo test test-quick lint

demo:
	cd examples/assistant && ../../$(RASA) horovodrun -np 2 rasa train --fixed-model-name demo
	cd examples/assistant && ../../$(RASA) python -W ignore chat.py models/demo.tar.gz

test: lint
	$(RASA) pytest -q
	$(ASR) pytest -q tests/core tests/keras_api

test-quick:
	$(RASA) pytest -q -m "not slow"

lint:
	$(RASA) ruff check .
	$(RASA) ruff format --check .
	$(RASA) mypy
	$(RASA) lint-imports --no-cache
