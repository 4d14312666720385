import pytest

from afpe_monai.data.readers import guards


@pytest.fixture(autouse=True)
def no_warning_was_given_yet(monkeypatch):
    monkeypatch.setattr(guards, "_given", set())
