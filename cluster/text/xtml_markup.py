"""How the tags of XTML are spelled. It is the markup of Kimi K3: XML whose brackets are control tokens."""

import re

OPEN = "<|open|>"
CLOSE = "<|close|>"
SEPARATOR = "<|sep|>"
END_OF_MESSAGE = "<|end_of_msg|>"
BRACKETS = (OPEN, CLOSE, SEPARATOR)
OPENING_TAG = re.compile(f"{re.escape(OPEN)}.*?{re.escape(SEPARATOR)}", re.DOTALL)
ATTRIBUTE = re.compile(r'(\w+)="([^"]*)"')


def is_xtml(template: str) -> bool:
    return all(bracket in template for bracket in BRACKETS)


def opening(tag: str, /, **attributes: object) -> str:
    written = "".join(f' {name}="{escape(str(value))}"' for name, value in attributes.items())
    return OPEN + tag + written + SEPARATOR


def closing(tag: str) -> str:
    return CLOSE + tag + SEPARATOR


def element(tag: str, content: str, /, **attributes: object) -> str:
    return opening(tag, **attributes) + content + closing(tag)


def escape(value: str) -> str:
    return value.replace("&", "&amp;").replace('"', "&quot;")


def attributes_of(tag: str) -> dict[str, str]:
    return {name: value.replace("&quot;", '"').replace("&amp;", "&") for name, value in ATTRIBUTE.findall(tag)}


def with_values_apart(prompt: str, boundary: str) -> str:
    """Puts `boundary` around each attribute's value. The model was trained on values that were tokenized alone."""

    def apart(attribute: re.Match[str]) -> str:
        return f'{attribute[1]}="{boundary}{attribute[2]}{boundary}"'

    return OPENING_TAG.sub(lambda tag: ATTRIBUTE.sub(apart, tag[0]), prompt)
