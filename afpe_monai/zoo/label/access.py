"""Who may use the Label server, and what a request may touch.

MONAI Label itself answers every web page, takes paths from requests, and deletes on demand.
"""

import base64
import filecmp
import ipaddress
import os
import re
import secrets
from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Any

from monailabel.config import settings
from monailabel.datastore.local import LocalDatastore
from monailabel.interfaces.utils.app import app_instance
from monailabel.utils.sessions import Sessions
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from afpe_monai.errors import InputError

TOKEN_VARIABLE = "AFPE_MONAI_LABEL_TOKEN"
# What the app's documented requests, 3D Slicer and OHIF use. A route that MONAI Label adds later is closed.
ROUTES = {
    "GET": r"|docs|openapi\.json|favicon\.ico|info|train|auth(/token/valid)?|session/[^/]+"
    r"|datastore(/(image|label)(/info)?)?|(ohif|proxy/dicom)(/.*)?",
    "HEAD": r"datastore/(image|label)",
    "POST": r"(infer|activelearning)/[^/]+|auth/token|proxy/dicom/(wado|stow)/studies(/[\d.]+)?",
    "PUT": r"session|datastore(/(image|label)(/info)?|/updatelabelinfo)?",
    "DELETE": r"session/[^/]+",
    "OPTIONS": r".*",
}
Refusal = tuple[int, str]


def read_token() -> str:
    """The secret that every request must carry, or "" if none is set."""
    token = os.environ.get(TOKEN_VARIABLE, "")
    if token and not re.fullmatch(r"[A-Za-z0-9_-]{16,}", token):
        raise InputError(f"{TOKEN_VARIABLE} must be 16 or more letters, digits, - or _.")
    return token


def read_origins(text: str) -> set[str]:
    """The web origins in `a,b`, as a browser writes them in its Origin header."""
    origins = {word.rstrip("/").lower() for word in text.replace(",", " ").split()}
    for origin in origins:
        if not re.fullmatch(r"https?://[\w.:\[\]-]+", origin):
            raise InputError(f"An origin is written like http://localhost:3000; got {origin!r}.")
    return {re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in origins}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(str(host).removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def check_sender(headers: Headers, peer: str, origins: Collection[str], logs_in: bool) -> Refusal | None:
    """Refuse foreign web pages and, unless the server asks for a login, other computers.

    Args:
        headers: Those of the request.
        peer: The address that it came from.
        origins: The web origins that the user has named.
        logs_in: Whether a token or MONAI Label's own login protects the server.
    """
    host, origin = headers.get("host", ""), headers.get("origin")
    # A page whose name was pointed at this computer (DNS rebinding) still sends that name as the host.
    if not logs_in and not (is_loopback(peer) and is_loopback(re.sub(r":\d+$", "", host).strip("[]"))):
        return 403, f"This server answers only on localhost. To serve others, set {TOKEN_VARIABLE}."
    if origin is None:  # A browser sends none for a link or a picture, but says whose page it is on.
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    else:
        is_foreign = origin not in (f"http://{host}", f"https://{host}", *origins)
    return (403, "This web page may not use the server. Name it in --origins.") if is_foreign else None


class Guard:
    """ASGI middleware that stands before every route.

    The token comes as the password of HTTP's Basic scheme, or as the first part of the path. Slicer needs the
    second: it downloads a scan without any header.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan" and (refusal := self._check(scope)):
            status, reason = refusal
            challenge = {"WWW-Authenticate": 'Basic realm="afpe-monai"'} if status == 401 else None
            await JSONResponse({"detail": reason}, status, challenge)(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _check(self, scope: Scope) -> Refusal | None:
        token, origins, headers = app_instance().token, app_instance().origins, Headers(scope=scope)
        logs_in = bool(token) or settings.MONAI_LABEL_AUTH_ENABLE
        if refusal := check_sender(headers, (scope["client"] or [""])[0], origins, logs_in):
            return refusal
        path = scope["path"].removeprefix(scope["root_path"]).strip("/")
        first, _, rest = path.partition("/")
        if token and secrets.compare_digest(first.encode(), token.encode()):
            scope["root_path"], path = f"{scope['root_path']}/{token}", rest
        elif token and not secrets.compare_digest(_password(headers), token.encode()):
            return 401, "Give the token as the password, or in the server's address: http://HOST:PORT/TOKEN."
        route = path.removeprefix(settings.MONAI_LABEL_API_STR.strip("/")).strip("/")
        is_listed = re.fullmatch(ROUTES.get(scope.get("method", ""), "(?!)"), route)
        if not is_listed or re.search(r"\\|(^|/)\.\.(/|$)", route):
            return 403, "This server predicts, and stores new scans and labels. It does nothing else."
        return None


def _password(headers: Headers) -> bytes:
    try:
        return base64.b64decode(headers.get("authorization", "").removeprefix("Basic ")).partition(b":")[2]
    except ValueError:
        return b""


class Studies(LocalDatastore):
    """A folder of scans to which requests can add, but in which they replace nothing."""

    def add_image(self, image_id: str, image_filename: str, image_info: dict[str, Any]) -> str:
        _check_name("An image's name", image_id)
        suffix = self._to_id(Path(image_filename).name)[1]
        if f"*{suffix}" not in self._extensions:
            raise InputError(f"The studies hold no files of the type {suffix!r}.")
        file = self.get_image_uri(image_id) or Path(self._datastore.image_path(), image_id + suffix)
        if not os.path.lexists(file):
            return super().add_image(image_id, image_filename, image_info)
        if not filecmp.cmp(file, image_filename, shallow=False):
            raise InputError(f"The studies have another image called {image_id!r}. Rename yours.")
        return image_id

    def save_label(self, image_id: str, label_filename: str, label_tag: str, label_info: Any) -> str:
        _check_name("A tag", label_tag)
        if not self.get_image_uri(image_id):
            raise InputError(f"The studies have no image {image_id!r}.")
        suffix = self._to_id(Path(label_filename).name)[1]
        old = Path(self._datastore.label_path(label_tag), image_id + suffix)
        if os.path.lexists(old):
            (old.parent / "previous").mkdir(exist_ok=True)
            old.rename(old.parent / "previous" / f"{datetime.now():%Y%m%d-%H%M%S-%f}_{old.name}")
        return super().save_label(image_id, label_filename, label_tag, label_info)


class PrivateSessions(Sessions):
    """MONAI Label's own take an id for a path, and unpack tar files, whose members may lie anywhere."""

    def get_session(self, session_id: str, *arguments: Any, **options: Any) -> Any:
        is_id = re.fullmatch(r"[0-9a-f-]{36}", session_id)
        return super().get_session(session_id, *arguments, **options) if is_id else None

    def add_session(self, data_file: str, expiry: int = 0, uncompress: bool = False) -> Any:
        if uncompress and Path(data_file).is_file() and not data_file.endswith(".zip"):
            raise InputError("Only a .zip file can be uncompressed.")
        session_id, session = super().add_session(data_file, expiry, uncompress)
        Path(session.path).chmod(0o700)
        return session_id, session


def _check_name(what: str, name: str) -> None:
    if not re.fullmatch(r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]*", name):
        raise InputError(f"{what} may not start with a dot, or hold /, \\ or a colon; got {name!r}.")
