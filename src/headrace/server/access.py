"""Who may call which route. A route that is not named here needs the API key."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.core.options import ServerArgs
from headrace.server.pages import FILES
from headrace.server.replies import json_response

# The pages are the same for every server, and ask for the key before they show anything of it.
OPEN = frozenset({"/health", "/health_generate", "/ready", "/ping", "/metrics", *FILES})
_FOR_TRAINERS = frozenset(
    {
        *(f"/update_weights_from_{source}" for source in ("disk", "tensor", "distributed")),
        *("/init_weights_update_group", "/destroy_weights_update_group"),
        *("/begin_weight_update", "/end_weight_update", "/update_weight_version"),
        *("/pause_generation", "/continue_generation"),
        *("/release_memory_occupation", "/resume_memory_occupation"),
        *("/get_weights_by_name", "/weight_shapes", "/read_weight"),
    }
)
# These change the server or write to its disk: without a key they work only on loopback.
RESTRICTED = _FOR_TRAINERS.union(
    {"/start_profile", "/stop_profile", "/load_lora_adapter", "/unload_lora_adapter"}
)
# These take the admin key if there is one. The others among them act on other users' requests.
ADMINISTRATIVE = RESTRICTED | {"/flush_cache", "/abort_request"}


class Access:
    """Plain ASGI middleware, which adds nothing to the cost of a streamed chunk."""

    def __init__(self, app: ASGIApp, args: ServerArgs, restricted: tuple[str, ...] = ()) -> None:
        """Paths that start with one of `restricted` count as `RESTRICTED` too."""
        self._app, self._restricted = app, restricted
        admin = [args.admin_api_key] if args.admin_api_key else []
        self._user_keys = [args.api_key, *admin] if args.api_key else []
        self._admin_keys = admin or self._user_keys
        self._on_loopback = _is_loopback(args.host)
        self._open_admin = args.allow_open_admin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        path = scope["path"]
        if scope["method"] == "OPTIONS" or path in OPEN:
            return None
        if not path.isprintable():  # some Starlettes would route it without a final line break
            return json_response({"error": "Not Found"}, 404)
        restricted = path in RESTRICTED or path.startswith(self._restricted)
        administrative = restricted or path in ADMINISTRATIVE
        keys = self._admin_keys if administrative else self._user_keys
        if keys and not _bears_one_of(keys, Headers(scope=scope)):
            refusal = json_response({"error": "Unauthorized"}, 401)
            refusal.headers["www-authenticate"] = "Bearer"
            return refusal
        if not administrative:
            return None
        headers = Headers(scope=scope)
        trusted_for_being_local = not keys and self._on_loopback and not self._open_admin
        if _from_another_site(headers, local_only=trusted_for_being_local):
            return json_response({"error": "A page on another site cannot do this"}, 403)
        if restricted and not (keys or self._on_loopback or self._open_admin):
            needs = "--admin-api-key, --api-key or --allow-open-admin"
            return json_response({"error": f"Off loopback, this route needs {needs}"}, 403)
        return None


def open_to_pages(app: ASGIApp) -> ASGIApp:
    """CORS admits every origin. `Access` is what keeps other sites from administering."""
    return CORSMiddleware(app, allow_origins=["*"], allow_methods=["*"], allow_headers=["*"])


def _bears_one_of(keys: list[str], headers: Headers) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offers = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return any(
        hmac.compare_digest(offer.strip().encode("latin-1"), key.encode())
        for offer in offers
        for key in keys
    )


def _from_another_site(headers: Headers, *, local_only: bool) -> bool:
    """With `local_only`, that includes a site whose name was made to resolve to this machine."""
    site = headers.get("sec-fetch-site")
    if site is not None and site not in ("same-origin", "none"):
        return True
    page = headers.get("origin") or headers.get("referer")
    if page is None:
        return False
    try:
        address = urlsplit(page)
    except ValueError:
        return True
    if local_only and not _is_loopback(address.hostname or ""):
        return True
    return site is None and address.netloc != headers.get("host")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
