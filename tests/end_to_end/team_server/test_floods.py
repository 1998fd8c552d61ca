"""Requests take the relay, and Serve still counts each one."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
from servers import wait_for

pytestmark = pytest.mark.slow


def test_serves_metrics_count_a_burst_that_took_none_of_its_actor_calls(server):
    token = (Path.home() / ".ray" / "auth_token").read_text().strip()
    url = re.search(r"metrics: (http://[\d.:]+/metrics)", server.log)[1]

    def counted():
        page = httpx2.get(url, headers={"Authorization": f"Bearer {token}"}, timeout=60).text
        series = re.findall(r"^ray_serve_(\w+)_total\{(.*)\} (\S+)$", page, re.MULTILINE)
        names = ["num_http_requests", "deployment_request_counter", "num_router_requests"]
        ours = [
            (name, float(value)) for name, labels, value in series if re.search('route="[^"]*/input_items"', labels)
        ]
        return [sum(value for name, value in ours if name == wanted) for wanted in names]

    def ask(number):
        return client.get(f"{server.url}/v1/responses/resp_{number}/input_items").status_code

    with httpx2.Client(headers={"x-api-key": "key-of-red"}, timeout=60) as client, ThreadPoolExecutor(20) as pool:
        assert set(pool.map(ask, range(40))) == {404}
    wait_for(lambda: counted() == [40, 40, 0], pause=1)
