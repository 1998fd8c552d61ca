import pytest


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    """For tests that leave tokenizers or headers behind."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
