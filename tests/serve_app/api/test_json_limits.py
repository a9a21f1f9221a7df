import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.serve_app.api.errors import ApiError
from outrider.serve_app.api.json_limits import MAX_CONTAINERS, MAX_DEPTH, check_json_size

PUNCTUATION = st.text('"\\[]{}:,é\0')


@given(st.recursive(PUNCTUATION, lambda inner: st.lists(inner) | st.dictionaries(PUNCTUATION, inner), max_leaves=8))
def test_depth_is_that_of_the_parsed_value_whatever_its_strings_hold(value):
    def depth(one):
        inner = one.values() if isinstance(one, dict) else one
        return 0 if isinstance(one, str) else 1 + max(map(depth, inner), default=0)

    room = MAX_DEPTH - depth(value)
    body = b"[" * room + json.dumps(value, ensure_ascii=False).encode() + b"]" * room
    check_json_size(body)
    with pytest.raises(ApiError, match="nesting"):
        check_json_size(b"[%s]" % body)


def test_json_inside_a_prompt_is_only_text():
    many = json.dumps([[]] * MAX_CONTAINERS)
    check_json_size(json.dumps({"prompt": many}).encode())
    with pytest.raises(ApiError, match="lists and objects"):
        check_json_size(many.encode())
