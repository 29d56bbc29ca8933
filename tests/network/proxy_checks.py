"""A real proxy, on a host that cannot resolve outside names. `test_traffic.py` runs this."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

import smolpack
from helpers import cli, cli_json
from helpers.api_server import ApiServer, server_context
from helpers.far_side import far_network, hosts_file
from network.credential_checks import clients, output

PROXY, INTRANET, OUTSIDE = (
    "192.0.2.7",
    "192.0.2.8",
    "198.51.100.7",
)  # only the proxy has a route out
OUTSIDE_NAMES = dict.fromkeys(["api.example.com", "www.example.com", "example.org"], OUTSIDE)
NAMES = {"proxy.example.com": PROXY, "wiki.example.com": INTRANET, "local.example.com": "127.0.0.1"}
URL = "http://user:pass-word@proxy.example.com:3128"
SETTINGS = f"""Port 3128
Listen {PROXY}
BasicAuth user pass-word
ConnectPort 443
LogLevel Connect
"""


@pytest.fixture(autouse=True)
def world(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "localhost, .wiki.example.com")
    (ca := trustme.CA()).cert_pem.write_to_path("company.pem")
    Path("hosts").write_text(hosts_file(OUTSIDE_NAMES))
    Path("proxy.conf").write_text(f'{SETTINGS}LogFile "{tmp_path}/proxy.log"\n')
    script = "mount --bind hosts /etc/hosts && exec tinyproxy -d -c proxy.conf"
    with (
        far_network(tmp_path_factory.mktemp("etc"), [PROXY, INTRANET, OUTSIDE], NAMES) as far,
        far.running("unshare", "--mount", "sh", "-c", script, listens_at=(PROXY, 3128)),
    ):
        yield SimpleNamespace(
            secure=ApiServer(far.listen(OUTSIDE, 443), server_context(ca, *OUTSIDE_NAMES)),
            plain=ApiServer(far.listen(OUTSIDE, 80)),
            wiki=ApiServer(far.listen(INTRANET, 80)),
        )
        for each in smolpack.machines():
            smolpack.Machine.get(each.name).delete(force=True, checkpoints=True)


def test_allowed_connections_go_through_the_proxy(world, monkeypatch):
    def reached(*requests):
        script = "; ".join(
            f"curl -sf -o /dev/null {each} && echo yes || echo no" for each in requests
        )
        return output(machine, script).split()

    monkeypatch.setenv("KEY", "the-real-value")
    flags = ["--proxy", URL, "--ca", "company.pem", "--credential", "api=KEY@api.example.com"]
    cli("create", clients(), "--name", "box", "--allow-host", "example.com", *flags)
    monkeypatch.delenv("no_proxy")
    monkeypatch.delenv("NO_PROXY", raising=False)
    machine = smolpack.Machine.get("box")
    allowed = ["https://www.example.com/", "http://www.example.com/", "http://wiki.example.com/"]
    assert reached(*allowed, '-H "X-Api-Key: $KEY" https://api.example.com/') == ["yes"] * 4
    assert world.secure.header("X-Api-Key") == "the-real-value"
    assert world.plain.header("Proxy-Authorization") is None
    apt = "/usr/lib/apt/apt-helper download-file https://www.example.com/apt /tmp/apt >/dev/null"
    assert output(machine, f"{apt} && cat /tmp/apt") == "hello\n"
    assert (
        reached(
            "https://example.org/",
            "-H 'Host: example.org' http://www.example.com/",
            "--request-target http://example.org/ http://www.example.com/",
            f"-x {URL} http://example.org/",
            f"-k https://{OUTSIDE}/",
            "http://local.example.com/",
            "https://www.example.com:8443/",
        )
        == ["no"] * 7
    )
    asked = Path("proxy.log").read_text()
    assert [each in asked for each in ("www.example.com", "example.org", "wiki", "local.")] == [
        *(True, False, False, False)
    ]
    log = machine.logs("network").decode()
    assert "proxy.example.com:3128: it is the proxy" in log
    assert "www.example.com:8443: the proxy answered 403" in log

    assert "pass-word" not in log + repr(cli_json("ps")) + output(machine, "env")
    checkpoint = cli("checkpoint", "box").stdout.decode().split()[0]
    assert "proxy" not in repr(cli_json("inspect", checkpoint))
    assert cli("diff", clients(), checkpoint).stdout.split()[1::2] == [b"/etc/hosts"]

    cli("update", "box", "--proxy", URL.replace("pass-word", "wrong"))
    assert reached("https://www.example.com/", "http://www.example.com/") == ["no"] * 2
    assert "the proxy answered 40" in machine.logs("network").decode().splitlines()[-1]
    monkeypatch.setenv("HTTPS_PROXY", URL)
    cli("update", "box", "--proxy", "env:HTTPS_PROXY", "--remove-ca")
    assert reached("https://www.example.com/", "-k https://www.example.com/") == ["no", "yes"]


DOCKERFILE = """FROM library:clients
ADD https://www.example.com/added /added
RUN wget -qO /fetched https://example.org/ && wget -qO /plain http://example.org/
"""


def test_a_build_uses_the_proxy_and_keeps_no_trace_of_it():
    base = smolpack.open(clients())
    Path("app").mkdir()
    Path("app/Dockerfile").write_text(DOCKERFILE)
    Path("app/Smolfile").write_text(
        'net = true\ninit = ["curl -fsSo /inited https://example.org/"]\nsmolpack.dockerfile = "Dockerfile"'
    )
    cli("build", "app", "-t", "app", "--no-cache", "--proxy", URL, "--ca", "company.pem")
    built, made = smolpack.open("app"), ["/added", "/fetched", "/inited", "/plain"]
    assert [built.read_file(each) for each in made] == [b"hello\n"] * 4
    changed = {each.path for each in base.diff(built)}
    assert changed - {"/etc/hosts"} == set(made)
    assert "proxy" not in repr(built.inspect())
