import pytest
from scripted import THINKER, ScriptedServer

from latentserve.cluster.settings import Settings


@pytest.fixture(scope="session")
def scripted_with(checkpoint, tmp_path_factory):
    """A `ScriptedServer` with the demo's tokenizer, by its settings. Tests share those whose settings are equal."""
    servers = {}

    def get(**settings):
        name = repr(sorted(settings.items()))
        if name not in servers:
            given = {"model": str(checkpoint("demo")), "served_model_name": "model", "chat_template": THINKER}
            servers[name] = ScriptedServer(Settings(data_dir=str(tmp_path_factory.mktemp("store")), **given | settings))
        servers[name].reset()
        return servers[name]

    yield get
    for server in servers.values():
        server.stop()


@pytest.fixture
def scripted(scripted_with):
    return scripted_with()
