import pytest

from hvd_rasa.autostart import is_turned_off
from hvd_rasa.errors import HvdRasaError
from hvd_rasa.settings import Settings, read_settings


@pytest.mark.parametrize("text", ["1.5G", " 1.5 GiB\r", "1536m", "1.5gb"])
def test_sizes(text):
    assert read_settings({"HVD_RASA_MEMORY_BUDGET": text}).memory_budget == 3 * 2**29


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HVD_RASA", "maybe"),
        ("HVD_RASA_MEMORY_BUDGET", "512"),
        ("HVD_RASA_MEMORY_BUDGET", "0G"),
        ("HVD_RASA_MAX_TOKENS", "0"),
        ("HVD_RASA_THREADS", "-1"),
        ("HVD_RASA_BATCH_SIZE", "64"),
    ],
)
def test_bad_value_is_named(name, value):
    with pytest.raises(HvdRasaError, match=f"{name}='{value}' is not valid: expected"):
        read_settings({name: value})


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("MEMORY", "MEMORY_BUDGET"),
        ("THREDS", "THREADS"),
        ("RNAKS", "RANKS"),
        ("NUM_RANKS", "RANKS"),
        ("TIME_OUT", "TIMEOUT"),
        ("SNAPSHOTS_DIR", "SNAPSHOT_DIR"),
        ("CACHE_DIR", "CACHE"),
        ("engine", "ENGINE"),
    ],
)
def test_a_near_miss_gets_a_suggestion(name, meant):
    with pytest.raises(HvdRasaError, match=rf"Did you mean HVD_RASA_{meant}\?"):
        read_settings({f"HVD_RASA_{name}": "1"})


def test_the_names_of_an_image_or_a_service_are_not_ours():
    names = "VERSION REF TAG COMMIT DIR HOME IMAGE CACHE PORT PORT_80_TCP SERVICE_HOST REPO URL"
    assert read_settings({f"HVD_RASA_{name}": "0.1.0" for name in names.split()}) == Settings()


@pytest.mark.parametrize(("value", "is_off"), [("true", False), (" On", False), ("False", True)])
def test_the_switch_takes_words_too(value, is_off, monkeypatch):
    monkeypatch.setenv("HVD_RASA", value)
    assert read_settings({"HVD_RASA": value}) == Settings() and is_turned_off() == is_off


def test_only_settings_that_give_another_model_are_listed():
    settings = read_settings({"HVD_RASA_THREADS": "2", "HVD_RASA_MAX_TOKENS": "9"})
    assert settings.changing_the_model() == {"max_tokens": 9}
