"""The page at `/`, under a policy that lets it run only its own scripts and reach only this server."""

from pathlib import Path

from fastapi import APIRouter, Response

from .errors import ApiError

STATIC_PREFIX = "/static/"
_FOLDER = Path(__file__).with_name("static")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def playground_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    files = {path.name: path.read_bytes() for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}

    @routes.get(STATIC_PREFIX + "{name}")
    async def static(name: str) -> Response:
        if name not in files:
            raise ApiError(404, "Not Found")
        return Response(files[name], media_type=_MEDIA_TYPES[Path(name).suffix], headers=_HEADERS)

    @routes.get("/")
    async def playground() -> Response:
        return await static("index.html")

    return routes
