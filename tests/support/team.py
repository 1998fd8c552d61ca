"""A server as a team would run it: named keys, two models, two ingress replicas, and room for three groups."""

import json
import subprocess

import openai
import ray
import yaml
from collector import Collector
from servers import COMMAND, Server, wait_for

PLAIN_KEYS = ["plain-key-1", "plain-key-2"]
SECRET = "hunter2"  # It is in the hub's token and in the collector's URL.
KEYS = [
    {"name": "ops", "key": "key-of-ops", "admin": True},
    {"name": "red", "key": "key-of-red"},
    {"name": "blue", "key": "key-of-blue"},
    {"name": "small", "key": "key-of-small", "max-requests": 1},
]


class Team(Server):
    """`first` has one group of four slots. `second` follows its queue, from no groups to two."""

    def __init__(self, folder, first, second, **settings):
        self.keys_file = folder / "keys.yaml"
        self.keys_file.write_text(yaml.safe_dump(KEYS))
        self.first = {"model": str(first), "served-model-name": ["first", "also-first"], "max-num-seqs": 4}
        self.second = {"model": str(second), "served-model-name": "second", "max-num-seqs": 2}
        self.second |= {"min-groups": 0, "max-groups": 2, "scale-down-delay": 3}
        self.config = folder / "settings.yaml"
        self.collector = Collector()
        self.settings = settings | {
            "log-format": "json",
            "otlp-endpoint": self.collector.url.replace("://", f"://team:{SECRET}@"),
            "hf-token": f"hf_{SECRET}",
            "api-key": PLAIN_KEYS,
            "api-key-file": str(self.keys_file),
            "data-dir": str(folder / "data"),
            "ingress-replicas": 2,
            "tensor-parallel": 1,
            "rank-cpus": round(ray._private.utils.get_num_cpus() / 3.2, 2),
            "cache-tokens": 16384,
            "cache-api": True,
        }
        self.config.write_text(yaml.safe_dump(self.settings | {"models": [self.first, self.second]}))
        super().__init__("--config", self.config)
        self.key = PLAIN_KEYS[0]
        self.client = self.client.with_options(api_key=self.key)
        self.strict = self.strict.with_options(api_key=self.key)

    def __exit__(self, *error):
        with self.collector:
            super().__exit__(*error)

    @property
    def lines(self):
        """The whole lines of its log. One that is not JSON is an error."""
        return [json.loads(line) for line in self.log.split("\n")[:-1]]

    def client_of(self, name):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=f"key-of-{name}", max_retries=0, timeout=120)

    def groups_of(self, model):
        return [group for group in self.request("/v1/cluster")[1]["groups"] if group["model"] == model]

    def apply(self, *models):
        """Starts the command that serves these models in place of the present ones."""
        address, environment = self.ray
        config = self.config.with_name("applied.yaml")
        config.write_text(yaml.safe_dump(self.settings | {"models": list(models)}))
        line = [COMMAND, "serve", "--config", config, "--port", str(self.port), "--address", address, "--detach"]
        line += ["--hf-token", f"hf_{SECRET}", *(f"--api-key={key}" for key in PLAIN_KEYS)]
        return subprocess.Popen(line, stderr=subprocess.PIPE, text=True, env=environment | self.home)

    @property
    def home(self):
        return {"HOME": self.processes[0].environ()["HOME"]}

    def wait_until_asleep(self):
        wait_for(lambda: not self.groups_of("second"))
