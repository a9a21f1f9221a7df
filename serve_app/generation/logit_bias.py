"""Reads a `logit_bias` that came as JSON, whose keys can only be strings."""

import re
from typing import Any

from ...workers.core.errors import InvalidRequest

_TOKEN_ID = re.compile(r"-?[0-9]{1,18}")


def biases_by_id(biases: dict[str, Any]) -> dict[int, Any]:
    for key in biases:
        if not _TOKEN_ID.fullmatch(key):
            raise InvalidRequest("logit_bias", f"the key {key[:40]!r} is not a token id")
    return {int(key): bias for key, bias in biases.items()}
