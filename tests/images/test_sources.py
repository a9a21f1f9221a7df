import base64
from urllib.parse import quote

import pytest

from outrider.serve_app.images.sources import read_data_url
from outrider.workers.core.errors import InvalidRequest

DATA = bytes(range(256))
PLAIN, WRAPPED = base64.b64encode(DATA).decode(), base64.encodebytes(DATA).decode().replace("\n", "\r\n")


@pytest.mark.parametrize(
    "payload",
    [PLAIN, PLAIN.rstrip("="), WRAPPED, quote(WRAPPED, safe=""), base64.urlsafe_b64encode(DATA).decode()],
    ids=["plain", "unpadded", "wrapped", "escaped", "URL-safe"],
)
def test_every_usual_spelling_of_base64(payload):
    assert read_data_url(1, f"DATA:image/png;Base64,{payload}") == DATA


@pytest.mark.parametrize("payload", ["a", "ab?c", "abé", "ab%zz"])
def test_anything_else_is_refused(payload):
    with pytest.raises(InvalidRequest, match="image 3 is not valid base64"):
        read_data_url(3, f"data:image/png;base64,{payload}")
