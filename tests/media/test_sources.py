"""Where a medium's bytes may come from. Every URL here leads to the test's own server."""

import asyncio
import base64
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from headrace.core.errors import RequestError
from headrace.core.options import ServerArgs
from headrace.media import sources
from headrace.media.decode import decode_image
from tests.media.tiny_media import picture

DATA = b"\xff\xd8\xff\xfe a picture"
PRIVATE = {"allow_private_media_hosts": True}


def read(source, **options):
    async def reading():
        async with sources.Sources(ServerArgs("model", **options)).read(source) as data:
            return data

    return asyncio.run(reading())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        elsewhere = f"http://localhost:{self.server.server_port}/picture"
        targets = {"/moved": "/picture", "/loop": "/loop", "/away": elsewhere, "/file": "file:///a"}
        self.send_response(302 if self.path in targets else 404 if self.path == "/gone" else 200)
        self.send_header("location", targets.get(self.path, ""))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(DATA * (1000 if self.path == "/huge" else 1))
            if self.path == "/stall":
                self.rfile.read(1)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_base64_is_taken_in_its_usual_spellings():
    text = base64.b64encode(DATA).decode()
    wrapped = f"{text[:8]}\n{text[8:]}"
    url_safe = base64.urlsafe_b64encode(DATA).decode().rstrip("=")
    for source in (text, wrapped, url_safe, f"data:image/jpeg;base64,{text}", DATA):
        assert read(source) == DATA
    for source in ("data:image/png;base64,?", "ftp://a/b", "", 7):
        with pytest.raises(RequestError, match="base64"):
            read(source)


def test_a_request_names_files_only_where_that_is_allowed(tmp_path):
    (path := tmp_path / "a b.jpg").write_bytes(DATA)
    for source in (str(path), path.as_uri()):
        assert read(source, allow_local_media_files=True) == DATA
        with pytest.raises(RequestError, match="--allow-local-media-files"):
            read(source)
    assert read(path) == DATA  # no JSON can hold a `Path`


@pytest.mark.parametrize("mode", ["RGB", "P", "CMYK", "L", "RGBA", "YCbCr"])
def test_a_pillow_image_keeps_its_pixels(mode):
    image = picture(0).convert(mode)
    assert np.array_equal(decode_image(read(image)), image.convert("RGB"))


def test_a_private_host_is_not_even_dialled_by_default(host):
    host.asked.clear()
    for name in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]"):
        with pytest.raises(RequestError, match="--allow-private-media-hosts"):
            read(f"http://{name}:{host.server_port}/picture")
    assert host.asked == []
    assert read(f"{host.url}/moved", **PRIVATE) == DATA


def test_which_addresses_count_as_public():
    """These are only judged, never dialled."""
    inner = ["10.1.2.3", "172.16.0.9", "192.168.1.1", "169.254.1.1", "100.64.0.1", "0.0.0.0"]
    inner += ["224.0.0.1", "127.1", "::1", "::", "fe80::1", "fd00::1", "::ffff:10.1.2.3"]
    inner += ["64:ff9b::10.1.2.3", "2002:a01:203::"]  # NAT64 and 6to4 of a private address
    outer = ["11.1.2.3", "::ffff:11.1.2.3", "2600::1"]
    assert [*filter(sources.is_public, inner + outer)] == outer


def test_every_hop_is_checked(host, monkeypatch):
    with pytest.raises(RequestError, match="--allowed-media-domains"):
        read(f"{host.url}/away", allowed_media_domains=["127.0.0.1"], **PRIVATE)
    verdicts = iter([True])
    monkeypatch.setattr(sources, "is_public", lambda _: next(verdicts, False))
    with pytest.raises(RequestError, match="host is private"):
        read(f"{host.url}/away")
    assert host.asked[-2:] == ["/away", "/away"]


@pytest.mark.parametrize(
    ("path", "complaint"),
    [
        ("/loop", "redirects more than 5"),
        ("/file", "not http"),
        ("/gone", "HTTP 404"),
        ("/huge", "at most 1000 bytes"),
        ("/stall", "within 0.2 s"),
    ],
)
def test_a_url_that_misbehaves_is_refused(host, monkeypatch, path, complaint):
    monkeypatch.setattr(sources, "MAX_BYTES", 1000)
    with pytest.raises(RequestError, match=complaint):
        read(host.url + path, media_timeout=0.2 if path == "/stall" else 60, **PRIVATE)
