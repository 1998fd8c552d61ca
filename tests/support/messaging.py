"""Anthropic's SDK in front of a test's server."""

import functools

import anthropic

HI = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather.", "input_schema": CITY}
ASKED = {"model": "claude-sonnet-4-6", "max_tokens": 200, "messages": HI}


@functools.cache
def client_of(url, key):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=60, _strict_response_validation=True)


def sdk(server):
    return client_of(server.url, server.key)


def whole(server, **fields):
    return sdk(server).beta.messages.create(**ASKED | fields)


def streamed(server, **fields):
    with sdk(server).beta.messages.stream(**ASKED | fields) as stream:
        return stream.get_final_message()


def user(*content, **fields):
    return {"role": "user", "content": list(content), **fields}


def assistant(*content):
    return {"role": "assistant", "content": list(content)}


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def use(name, number, **arguments):
    return {"type": "tool_use", "id": f"toolu_{number}", "name": name, "input": arguments}


def result(number, content, **fields):
    return {"type": "tool_result", "tool_use_id": f"toolu_{number}", "content": content, **fields}
