import pytest

from afpe_monai.data.readers import notes


@pytest.fixture(autouse=True)
def no_warning_was_given_yet(monkeypatch):
    monkeypatch.setattr(notes, "_given", set())
