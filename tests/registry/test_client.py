"""The client against Distribution, with a front that adds what hosted registries do."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import requests

import smolpack
from helpers import noise

FILES = {"data": noise(3_000_000)}
LOGIN = base64.b64encode(b"me:hunter2").decode()


class Front(BaseHTTPRequestHandler):
    def answer(self, status, headers=(), body=b"", cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def relay(self):
        server, given = self.server, self.headers.get("Authorization")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path.startswith("/token"):
            allowed = given == f"Basic {LOGIN}" or (given is None and "push" not in self.path)
            server.token += allowed
            return (
                self.answer(200, body=b'{"token":"t%d"}' % server.token)
                if allowed
                else self.answer(401)
            )
        if "tokens" in server.quirks and given != f"Bearer t{server.token}":
            return self.answer(
                401, {"WWW-Authenticate": f'Bearer realm="http://{server.address}/token"'}
            )
        if "basic" in server.quirks and given != f"Basic {LOGIN}":
            return self.answer(401, {"WWW-Authenticate": 'Basic realm="test"'})
        is_first_try = (self.command, self.path.partition("?")[0]) not in server.seen
        server.seen.add((self.command, self.path.partition("?")[0]))
        if "busy" in server.quirks and is_first_try and self.command != "PUT":
            return self.answer(429, {"Retry-After": "0"})
        headers = {
            k: v
            for k, v in self.headers.items()
            if not (k == "Range" and "no ranges" in server.quirks)
        }
        real = requests.request(
            self.command, f"http://{server.real}{self.path}", headers=headers, data=body
        )
        cut = "cuts" in server.quirks and is_first_try and len(real.content) > 1_000_000
        return self.answer(real.status_code, real.headers, real.content, cut)

    do_GET = do_HEAD = do_POST = do_PUT = relay  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def front(registry, repository):
    with ThreadingHTTPServer(("127.0.0.1", 0), Front) as server:
        server.real, server.address = registry, f"127.0.0.1:{server.server_port}"
        server.quirks, server.seen, server.token = set(), set(), 0
        server.reference = repository.replace(registry, server.address) + ":v1"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def log_in(folder, config):
    (folder / "docker").mkdir(exist_ok=True)
    (folder / "docker/config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("quirk", ["tokens", "basic", "busy", "no ranges", "cuts"])
def test_a_push_and_a_pull_get_through(front, tiny, new_home, tmp_path, quirk):
    log_in(tmp_path, {"auths": {front.address: {"auth": LOGIN}}})
    front.quirks = {quirk}
    pushed = tiny(FILES).push(front.reference)
    new_home()
    assert smolpack.pull(front.reference).id == pushed.id
    assert smolpack.check().ids == [pushed.id]


def test_a_credential_helper_is_asked(front, tiny, tmp_path, monkeypatch):
    helper = tmp_path / "docker-credential-test"
    helper.write_text("""#!/bin/sh\necho '{"Username": "me", "Secret": "hunter2"}'\n""")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    log_in(tmp_path, {"credHelpers": {front.address: "test"}})
    front.quirks = {"basic"}
    assert tiny().push(front.reference).bytes_moved > 0


def test_a_stale_login_stops_a_push_but_not_a_public_pull(front, tiny, tmp_path):
    bundle = tiny()
    bundle.push(front.reference)
    log_in(tmp_path, {"auths": {front.address: {"auth": base64.b64encode(b"me:stale").decode()}}})
    front.quirks = {"tokens"}
    assert smolpack.pull(front.reference).id == bundle.id
    with pytest.raises(smolpack.TransferError, match=r"401(.|\n)*log in") as caught:
        bundle.push(front.reference)
    assert "stale" not in str(caught.value)


def test_the_library_serves_when_the_registry_is_out_of_reach(front, tiny, caplog):
    bundle = tiny()
    bundle.push(front.reference)
    smolpack.pull(front.reference)
    front.shutdown()
    front.server_close()
    assert smolpack.open(front.reference, pull="missing").id == bundle.id
    assert not caplog.text
    assert smolpack.open(front.reference).id == bundle.id
    assert "library's copy" in caplog.text
    with pytest.raises(smolpack.TransferError, match="cannot be reached"):
        smolpack.open(front.reference, pull="always")
