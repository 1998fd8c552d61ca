"""A fault of the server's own is never blamed on the request."""

from unittest import mock

import pytest


@pytest.mark.parametrize(("fault", "status"), [(MemoryError, 500), (OSError, 500), (TypeError, 400)])
def test_what_a_template_raises_is_the_client_s_fault_only_if_a_message_can_cause_it(scripted, fault, status):
    body = {"messages": [{"role": "user", "content": "Hello"}]}
    with mock.patch.object(scripted.language.template.renderer, "render", side_effect=fault):
        reply = scripted.http.post("/v1/chat/completions", json=body, headers={"Connection": "close"})
    assert reply.status_code == status
