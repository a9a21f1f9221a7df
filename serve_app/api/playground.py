"""The page at `/`, under a policy that lets it run only its own script and reach only this server."""

import base64
import hashlib
from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import HTMLResponse


def playground_routes() -> APIRouter:
    routes = APIRouter()
    page = Path(__file__).with_suffix(".html").read_text("utf-8")
    inline = "; ".join(f"{tag}-src '{_hash_of(page, tag)}'" for tag in ("script", "style"))
    policy = f"default-src 'none'; {inline}; connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"

    @routes.get("/", include_in_schema=False)
    async def playground() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    return routes


def _hash_of(page: str, tag: str) -> str:
    content = page.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
    return "sha256-" + base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
