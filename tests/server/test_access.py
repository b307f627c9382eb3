"""Who may call what: every registered route, without starting a server."""

import asyncio
import re
from types import SimpleNamespace

import pytest
from starlette.responses import Response

from headrace.core.options import ServerArgs
from headrace.server.access import ADMINISTRATIVE, RESTRICTED, Access
from headrace.server.app import ROUTERS, create_app, create_routes

ROUTES = [
    (method, route.path) for each in ROUTERS for route in each.routes for method in route.methods
] + [("GET", "/openapi.json")]
OPEN = re.compile(r"/(health|health_generate|ready|ping|metrics|docs|page/[\w.]+)?")


def status_of(app, method, path, headers=()):
    sent = []
    headers = {"host": "localhost:30000"} | dict(headers)
    raw = [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]
    scope = {"type": "http", "method": method, "path": path, "headers": raw, "query_string": b""}

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope, None, send))
    return sent[0]["status"]


def guard(**options):
    """Access in front of routes that all answer 200."""
    return Access(Response(), ServerArgs("model", **options))


def app_with(**options):
    return create_app(SimpleNamespace(args=ServerArgs("model", **options)))


def test_with_a_key_only_probes_metrics_and_static_files_are_open():
    app, bare = app_with(api_key="user"), guard(api_key="user")
    wrong = [{}, {"authorization": "Bearer use"}, {"authorization": "user"}, {"x-api-key": "é"}]
    for method, path in ROUTES:
        if OPEN.fullmatch(path):
            assert status_of(bare, method, path) == 200
            continue
        for headers in wrong:
            assert status_of(app, method, path, headers) == 401, path
        for headers in ({"authorization": "bearer user"}, {"x-api-key": "user"}):
            assert status_of(bare, method, path, headers) == 200, path


def test_whatever_changes_the_server_is_restricted():
    changing = re.compile(
        r"read_weight|weight_shapes|weights|update_weight|_weight_update|memory|_generation|lora|profile"
    )
    assert {path for _, path in ROUTES if changing.search(path)} == RESTRICTED
    assert {path for _, path in ROUTES} > ADMINISTRATIVE


@pytest.mark.parametrize(
    ("options", "key", "restricted", "administrative"),
    [
        ({}, None, 200, 200),
        ({"host": "::1"}, None, 200, 200),
        ({"host": "0.0.0.0"}, None, 403, 200),
        ({"host": "0.0.0.0", "allow_open_admin": True}, None, 200, 200),
        ({"host": "0.0.0.0", "api_key": "user"}, "user", 200, 200),
        ({"api_key": "user", "allow_open_admin": True}, None, 401, 401),
        ({"admin_api_key": "admin"}, None, 401, 401),
        ({"api_key": "user", "admin_api_key": "admin"}, "user", 401, 401),
        ({"api_key": "user", "admin_api_key": "admin"}, "admin", 200, 200),
    ],
)
def test_admin_key_else_api_key_else_loopback(options, key, restricted, administrative):
    app, headers = guard(**options), {"authorization": f"Bearer {key}"} if key else {}
    for path in ADMINISTRATIVE:
        expected = restricted if path in RESTRICTED else administrative
        assert status_of(app, "POST", path, headers) == expected
        for elsewhere in (
            {"origin": "http://a.test"},
            {"origin": "null"},
            {"referer": "http://a.test/page"},
            {"sec-fetch-site": "same-site"},
        ):
            assert status_of(app, "POST", path, headers | elsewhere) in (401, 403)


def test_no_other_spelling_of_a_path_gets_past_the_admin_key():
    options, user = {"api_key": "user", "admin_api_key": "admin"}, {"x-api-key": "user"}
    app = app_with(**options)
    for path in ADMINISTRATIVE:
        assert status_of(guard(**options), "POST", path + "\n", user) == 404
        for other in (path + "/", "/" + path, "/health/.." + path, path.upper(), path + " "):
            assert status_of(app, "POST", other, user) in (307, 404), other
        assert status_of(app, "OPTIONS", path) == 405


def test_without_a_key_a_page_must_itself_be_local():
    own = {"origin": "http://localhost:30000", "sec-fetch-site": "same-origin"}
    rebound = {"origin": "http://a.test:30000", "host": "a.test:30000"}
    assert status_of(guard(), "POST", "/start_profile", own) == 200
    assert status_of(guard(), "POST", "/start_profile", rebound) == 403
    keyed = rebound | {"x-api-key": "user"}
    assert status_of(guard(api_key="user"), "POST", "/start_profile", keyed) == 200


def test_a_failure_in_a_route_is_a_500_that_a_page_can_read():
    sent = []

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "GET", "path": "/health", "headers": [(b"origin", b"null")]}
    with pytest.raises(AttributeError):  # this client has no `healthy`
        asyncio.run(app_with()(scope, None, send))
    assert sent[0]["status"] == 500
    assert (b"access-control-allow-origin", b"*") in sent[0]["headers"]
    assert b"its log says why" in sent[1]["body"]


def test_openapi_describes_every_route():
    whole = create_routes(None).openapi()
    paths = whole["paths"]
    static = re.compile(r"/(docs|openapi.json|page/.*)?")
    assert set(paths) == {p.replace(":path", "") for _, p in ROUTES if not static.fullmatch(p)}
    operations = [(path, each) for path, methods in paths.items() for each in methods.values()]
    assert not [path for path, operation in operations if not operation.get("description")]
    body = paths["/generate"]["post"]["requestBody"]["content"]["application/json"]
    assert "sampling_params" in body["schema"]["properties"]
    assert all(set(each["responses"]) == {"200", "4XX", "503"} for _, each in operations)
    assert "text/event-stream" in paths["/generate"]["post"]["responses"]["200"]["content"]
    assert [each["name"] for each in paths["/flush_cache"]["get"]["parameters"]] == ["timeout"]
    assert whole["security"][0].keys() == whole["components"]["securitySchemes"].keys()
    assert "$ref" not in str(whole)
