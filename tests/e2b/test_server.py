"""What the owner of the server can rely on: keys, tokens, the ceiling, and restarts."""

import os
import signal
from pathlib import Path

import e2b
import pytest
import requests
import trustme
from e2b import Sandbox

import smolpack
from helpers import cli, eventually, free_port
from helpers.e2b_server import KEY, api_server

OWNER = {"X-API-KEY": KEY}


def test_keys_tokens_and_the_ceiling(named, template, monkeypatch):
    monkeypatch.setenv("TOKEN", "the-owners")
    ceiling = "--max-machines=2", "--allow-host=example.com", "--secret=TOKEN=env:TOKEN"
    with api_server(template, *ceiling) as server:
        url = server.url
        one = Sandbox.create(idempotency_key="once")
        two = Sandbox.create(allow_internet_access=False, network={"allow_out": ["a.example.com"]})
        assert Sandbox.create(idempotency_key="once").sandbox_id == one.sandbox_id
        with pytest.raises(e2b.RateLimitException):
            Sandbox.create()
        pages = Sandbox.list(limit=1)
        assert [pages.next_items()[0].sandbox_id for _ in range(2)] == [
            two.sandbox_id,
            one.sandbox_id,
        ]
        assert not pages.has_next

        def read(sandbox, token, **more):
            headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": token, **more}
            return requests.get(f"{url}/files?path=/etc/passwd", headers=headers).status_code

        token = one._envd_access_token
        assert [read(one, token), read(two, token), read(two, "", **OWNER)] == [200, 401, 401]
        for headers in ({}, {"X-API-KEY": token}, {"X-API-KEY": KEY[:-1]}):
            for path in ("/v2/sandboxes", f"/sandboxes/{one.sandbox_id}", "/templates"):
                assert requests.get(url + path, headers=headers).status_code == 401
        missing = requests.get(f"{url}/volumes", headers=OWNER)
        assert missing.json() == {
            "code": 501,
            "message": "smolpack does not implement GET /volumes",
        }

        def rules(sandbox):
            return smolpack.machines(labels={"smolpack.api": sandbox.sandbox_id})[
                0
            ].settings.network

        assert rules(one) == smolpack.Network(("example.com",))
        assert rules(two) == smolpack.Network((), ("a.example.com",), ())
        one.update_network({"deny_out": ["0.0.0.0/0"]})
        assert rules(one) == smolpack.Network((), (), ())
        with pytest.raises(e2b.CommandExitException):
            one.commands.run("getent hosts example.com")
        assert b"example.com" in smolpack.Machine.get(f"sandbox-{one.sandbox_id}").logs("network")
        two.kill()
        for body, status in (
            ({"cpuCount": 2}, 403),
            ({"memoryMB": 513}, 403),
            ({"network": {"allowOut": ["example.org"]}}, 403),
            ({"network": {"allowOut": ["10.0.0.0/8"]}}, 403),
            ({"network": {"blockEverything": True}}, 400),
            ({"envVars": {"A=B": ""}}, 400),
            ({"volumeMounts": [{"name": "/etc", "path": "/host"}]}, 501),
            *(
                ({"templateID": each}, 404)
                for each in ("busybox", "/etc", "127.0.0.1:1/a", "oci:.")
            ),
        ):
            assert (
                requests.post(f"{url}/v2/sandboxes", json=body, headers=OWNER).status_code == status
            )
        assert len(smolpack.machines()) == 1
        one.kill()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_sandboxes_and_their_commands_survive_a_restart(named, template, how):
    listen = f"127.0.0.1:{free_port()}"
    with api_server(template, "--allow-host=example.com", listen=listen) as server:
        lasting, brief = Sandbox.create(), Sandbox.create()
        worker = lasting.commands.run("while echo; do sleep 0.1; done", background=True, timeout=0)
        brief.set_timeout(3)
        Path("key").write_text(KEY)
        assert b"already serving" in cli("api", "--api-key-file=key", template, code=1).stderr
        server.send_signal(how)
        assert server.wait() == (0 if how == signal.SIGTERM else -how)
    with api_server(template, listen=listen):
        eventually(lambda: len(smolpack.machines()) == 1)
        eventually(lambda: smolpack.machines()[0].settings.network is None)  # the new ceiling
        lasting.commands.run(f"kill -0 {worker.pid}")
        assert [each.pid for each in lasting.commands.list()] == [worker.pid] * (
            how == signal.SIGTERM
        )
        lasting.kill()
    assert smolpack.machines() == []


def test_tls(tiny):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("tls.pem")
    Path("key").write_bytes(f"\ufeff# the first\r\n{KEY}\r\n".encode())
    how = {"templates": {"base": tiny().id}, "tls_cert": "tls.pem", "tls_key": "tls.pem"}
    with smolpack.serve_api("127.0.0.1:0", api_key_file="key", **how) as server:
        assert (
            requests.get(f"{server.url}/v2/sandboxes", headers=OWNER, verify="ca.pem").json() == []
        )


@pytest.mark.parametrize(
    ("flags", "key", "code", "said"),
    [
        (["--listen=0.0.0.0:0"], KEY, 2, "unencrypted"),
        (["--tls-cert=key", "--tls-key=key"], KEY, 2, "for TLS"),
        ([], "e2b_short", 2, "openssl rand"),
        ([], "", 2, "openssl rand"),
        (["--template=other=absent"], KEY, 4, "absent"),
        (["--template=other"], KEY, 2, "NAME=BUNDLE"),
        (["--on=ssh://server/agent"], KEY, 2, "--on takes"),
        (["--idle-timeout=5m"], KEY, 2, "does not apply"),
    ],
)
def test_a_server_that_cannot_be_safe_or_useful_does_not_start(tiny, flags, key, code, said):
    Path("key").write_text(key)
    done = cli("api", "--api-key-file=key", f"--template=base={tiny().id}", *flags, code=code)
    assert said in os.fsdecode(done.stderr)
