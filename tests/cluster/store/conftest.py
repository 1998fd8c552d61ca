import pytest

from latentserve.cluster.settings import Settings
from latentserve.cluster.store.database import Store


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path, monkeypatch):
    monkeypatch.setenv("LATENTSERVE_DATA_DIR", str(tmp_path))
    if request.param == "postgresql":
        monkeypatch.setenv("LATENTSERVE_DATABASE_URL", request.getfixturevalue("postgres").new_database())
    return Settings()


@pytest.fixture
def store(settings):
    yield (store := Store(settings))
    store.engine.dispose()
