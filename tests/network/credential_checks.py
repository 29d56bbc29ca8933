"""Credentials, with real clients in a guest and TLS servers outside. `test_traffic.py` runs this."""

import base64
import hashlib
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

import smolpack
from helpers import SMALL_MACHINE, cli, cli_json, eventually, run
from helpers.api_server import BLOCK, ApiServer, serve_websockets, server_context
from helpers.downloads import DEBIAN_CLIENTS
from helpers.far_side import far_network
from helpers.processes import children
from smolpack.support.files import data_ranges

API, SOCKETS, OTHER, IMPOSTOR = (f"192.0.2.{number}" for number in (7, 8, 9, 10))
NAMES = {
    "api.example.com": API,
    "neighbour.example.org": API,
    "ws.example.com": SOCKETS,
    "other.example.org": OTHER,
    "impostor.example.com": IMPOSTOR,
}
BINDING = "api=KEY@api.example.com,ws.example.com,impostor.example.com"
BEARER = '-H "Authorization: Bearer $KEY"'


@pytest.fixture(autouse=True)
def world(tmp_path, tmp_path_factory, monkeypatch):
    """The host trusts the servers' CA, but a guest does not."""
    monkeypatch.chdir(tmp_path)
    ca, value = trustme.CA(), "sk-" + os.urandom(16).hex()
    ca.cert_pem.write_to_path("servers.pem")
    monkeypatch.setenv("SSL_CERT_FILE", "servers.pem")
    monkeypatch.setenv("KEY", value)
    with far_network(tmp_path_factory.mktemp("etc"), {*NAMES.values()}, NAMES) as far:

        def server(address, issuer):
            return ApiServer(far.listen(address, 443), server_context(issuer, *NAMES))

        yield SimpleNamespace(
            value=value,
            api=server(API, ca),
            plain=ApiServer(far.listen(API, 80)),
            other=server(OTHER, ca),
            impostor=server(IMPOSTOR, trustme.CA()),
            sockets=serve_websockets(far.listen(SOCKETS, 443), server_context(ca, *NAMES)),
        )
        for each in smolpack.machines():
            smolpack.Machine.get(each.name).delete(force=True, checkpoints=True)


def clients():
    if not any("clients" in each.names for each in smolpack.bundles()):
        Path("Clients.toml").write_text(SMALL_MACHINE)
        smolpack.build("Clients.toml", image=DEBIAN_CLIENTS, name="clients")
    return "clients"


def output(machine, script):
    done = machine.exec(script, timeout=200)
    assert done.exit_code == 0, done.stderr
    return done.stdout.decode()


PYTHON = """
import os, ssl, urllib.request, websocket
header = {"Authorization": "Bearer " + os.environ["KEY"]}
strict = ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT
request = urllib.request.Request("https://api.example.com/python", headers=header)
print(urllib.request.urlopen(request, context=strict).status)
connection = websocket.create_connection("wss://ws.example.com/", header=header)
print(connection.recv())
connection.send("x" * 100_000)
print(len(connection.recv()))
"""
NODE = """
const headers = {authorization: `Bearer ${process.env.KEY}`};
require("https").get("https://api.example.com/node", {headers}, answer => answer.pipe(process.stdout));
"""


def test_curl_wget_python_and_node_need_no_settings(world):
    with smolpack.boot(clients(), credentials=[BINDING], user="nobody", workdir="/tmp") as machine:
        assert output(machine, "echo $KEY").startswith("SMOL_PLACEHOLDER_API_")
        output(machine, f"curl -fsS {BEARER} https://api.example.com/curl")
        output(
            machine, 'wget -q --header "Authorization: Bearer $KEY" https://api.example.com/wget'
        )
        assert output(machine, ["node", "-e", NODE]) == "hello\n"
        masked = "Bearer " + "*" * len(world.value)
        assert output(machine, ["python3", "-c", PYTHON]).splitlines() == ["200", masked, "100000"]
        assert [(each.path, each.headers["Authorization"]) for each in world.api.seen] == [
            (f"/{client}", f"Bearer {world.value}") for client in ("curl", "wget", "node", "python")
        ]
        assert world.sockets == [f"Bearer {world.value}"]

        with machine.spawn(f"curl -sN {BEARER} https://api.example.com/events") as events:
            assert events.read()[0] == b"data: one\n\n"
            world.api.proceed.release()
            assert events.read()[0] == b"data: two\n\n"
        both_ways = f"curl -s 'https://api.example.com/large?blocks=160' | curl -s {BEARER} -T - https://api.example.com/digest"
        assert output(machine, both_ways) == hashlib.sha256(BLOCK * 160).hexdigest()


def test_git_clones_and_pushes_with_basic_auth(world):
    run("git", "init", "-q", "--bare", "-b", "main", "repository.git")
    world.api.git_root, world.api.git_login = Path.cwd(), f"token:{world.value}".encode()
    script = """set -e
        git clone -q https://token:$KEY@api.example.com/repository.git one; cd one
        head -c 10000000 /dev/urandom > large; git add large; git hash-object large
        git -c user.name=Test -c user.email=test@example.com commit -qm Large
        git -c core.compression=0 push -q origin HEAD:main
        git clone -q $(git remote get-url origin) ../two; git hash-object ../two/large"""
    with smolpack.boot(clients(), credentials=[BINDING], workdir="/workspace") as machine:
        pushed, cloned = output(machine, script).split()
    stored = run("git", "-C", "repository.git", "rev-parse", "main:large").decode().strip()
    assert pushed == cloned == stored
    assert max(len(each.body) for each in world.api.seen) > 10_000_000


def test_a_guest_cannot_redirect_the_value(world):
    def curl(arguments):
        return machine.exec(f"curl -sk -w ' %{{http_code}}' {BEARER} {arguments}").stdout.decode()

    machine = smolpack.boot(clients(), name="box", credentials=[BINDING])
    placeholder = "Bearer " + output(machine, "printf %s $KEY")
    for arguments, server in [
        ("https://other.example.org/", world.other),
        (f"--resolve api.example.com:443:{OTHER} https://api.example.com/", world.other),
        ("-H 'Host: api.example.com' https://neighbour.example.org/", world.api),
        ("http://api.example.com/", world.plain),
        (
            "--location-trusted 'https://api.example.com/redirect?to=https://other.example.org/'",
            world.other,
        ),
    ]:
        server.seen.clear()
        assert curl(arguments) == "hello\n 200"
        assert server.header("Authorization") == placeholder
    world.api.seen.clear()
    assert curl("-H 'Host: other.example.org' https://api.example.com/").endswith(" 421")
    assert "certificate of the server is not trusted" in curl("https://impostor.example.com/")
    assert world.api.seen == world.impostor.seen == []
    echoed = curl("-i --compressed 'https://api.example.com/echo?gzip=1'")
    assert echoed.count("*" * len(world.value)) == 2

    # A host that has no credential is left alone, even at the address of one that has.
    machine.write_file("/servers.pem", Path("servers.pem").read_bytes())
    output(machine, "curl -fsS --cacert /servers.pem https://neighbour.example.org/")
    assert machine.exec("curl -s --cacert /servers.pem https://api.example.com/").exit_code == 60
    log = cli("logs", "box", "--network").stdout.decode()
    assert " used api: GET api.example.com 307\n" in log
    assert "refused https api.example.com:443: the Host header differs" in log
    assert "it must trust $SSL_CERT_FILE" in log


def holders(needle, folder):
    """List the files that have these bytes."""

    def holds(path):
        with path.open("rb") as file:
            for start, end in data_ranges(file.fileno()):
                for at in range(start, end, 1 << 24):
                    if needle in os.pread(file.fileno(), (1 << 24) + len(needle), at):
                        return True
        return False

    return [path.name for path in folder.rglob("*") if path.is_file() and holds(path)]


def test_the_value_is_in_no_memory_disk_log_or_process_list(world):
    login = base64.b64encode(f"me:{world.value}".encode())
    machine = smolpack.boot(clients(), name="box", credentials=[BINDING])
    script = f"""(env; curl -si {BEARER} https://api.example.com/echo
        curl -si -u me:$KEY https://api.example.com/echo) | tee /workspace/saved /tmp/saved /dev/console"""
    machine.start_job(script)
    eventually(lambda: machine.jobs()[0].state == "exited", 120)
    assert [each.headers["Authorization"] for each in world.api.seen] == [
        f"Bearer {world.value}",
        f"Basic {login.decode()}",
    ]
    pid = machine.info().pid
    listed = run("ps", "eww", "-p", ",".join(map(str, [pid, *children(pid)])))
    assert (b"PATH=" in listed, world.value.encode() in listed) == (True, False)
    saved = cli(
        "checkpoint", "box", "--with-memory", "-o", "box.smolcheckpoint"
    ).stdout  # not encrypted
    assert cli_json("inspect", "box.smolcheckpoint")["checkpoint"]["held_secrets"] is False, saved
    machine.suspend()
    folder = next((Path(os.environ["SMOLPACK_HOME"]) / "machines").iterdir())
    # The search does find what the guest had, in its memory, on its disk and in its logs.
    found = holders(b"X-Echo: Bearer ***", folder)
    assert {"ram", "console.log", "output.log"} <= set(found)
    assert any(each.startswith("workspace") for each in found)
    for needle in (world.value.encode(), login[8:]):
        assert holders(needle, Path(os.environ["SMOLPACK_HOME"])) == []


WORKER = """
import os, socket, ssl, time
context, address = ssl.create_default_context(), socket.gethostbyname("api.example.com")
while True:
    open("/tmp/ready", "w").close()
    while not os.path.exists("/tmp/go"):
        time.sleep(0.2)
    os.remove("/tmp/go")
    with context.wrap_socket(socket.create_connection((address, 443)), server_hostname="api.example.com") as tls:
        tls.sendall(f"GET /worker HTTP/1.0\\r\\nX-Api-Key: {os.environ['KEY']}\\r\\n\\r\\n".encode())
        tls.recv(99)
"""


def test_forks_and_resumed_processes_keep_working_and_a_file_rotates(world):
    """The worker loads the CA and looks up the address only once."""

    def sent_by(machine):
        world.api.seen.clear()
        output(
            machine,
            "until rm /tmp/ready; do sleep 0.1; done; touch /tmp/go; until [ -e /tmp/ready ]; do sleep 0.1; done",
        )
        return world.api.header("X-Api-Key")

    Path("key").write_text("the-first-value\n")
    options = {"credentials": ["api=KEY@api.example.com"], "secrets": ["KEY=file:key"]}
    machine = smolpack.boot(clients(), name="box", allow_hosts=["api.example.com"], **options)
    machine.write_file("/worker.py", WORKER.encode())
    machine.exec("python3 /worker.py >/dev/null 2>&1 &")
    assert sent_by(machine) == "the-first-value"
    Path("key").write_text("the-second-value\r\n")
    assert sent_by(machine) == "the-second-value"
    machine.suspend()
    assert sent_by(machine) == "the-second-value"
    assert sent_by(machine.fork(["fork"])[0]) == "the-second-value"
    checkpoint = machine.checkpoint(with_memory=True)
    with smolpack.boot(checkpoint.id, credentials=options["credentials"]) as resumed:
        assert sent_by(resumed) == world.value


def test_update_grants_rotates_and_revokes_at_once(world, monkeypatch):
    request = f"curl -s {BEARER} https://api.example.com/echo"
    machine = smolpack.boot(clients(), name="box", net=True)
    done = cli("update", "box", "--credential", BINDING, "--secret", "KEY=cmd:echo from-$KEY")
    assert b"next start" not in done.stderr
    output(machine, request)
    assert world.api.header("Authorization") == f"Bearer from-{world.value}"
    monkeypatch.setenv("KEY", "a-rotated-value")
    cli("update", "box", "--credential", BINDING)
    output(machine, request)
    assert world.api.header("Authorization") == "Bearer from-a-rotated-value"

    placeholder = output(machine, "printf %s $KEY")
    with machine.spawn(f"curl -sN {BEARER} 'https://api.example.com/events?wait=1'") as events:
        events.read()
        cli("update", "box", "--remove-credential", "api")
        assert events.wait() != 0
    assert output(machine, "echo ${KEY:-gone}") == "gone\n"
    assert "has no credential with that placeholder" in output(
        machine, f"KEY={placeholder}; {request}"
    )
    stored = f"curl -s -d from-{world.value} https://api.example.com/echo"
    assert world.value not in output(machine, stored)


SMOLFILE = """
init = ["curl -fsS https://api.example.com/init", "env > /init-env"]

[secrets]
AUTH = { from_env = "KEY" }
REFRESH = { from_file = "%s" }

[[network.credentials]]
name = "header"
environment_variable = "AUTH"
allowed_hosts = ["*.example.com"]
methods = ["GET"]
set_header = "x-api-key"

[[network.credentials]]
name = "oauth"
environment_variable = "REFRESH"
allowed_hosts = ["api.example.com"]
injection_location = { header = false, body = true }
"""


def test_a_smolfile_grants_and_its_bundle_only_requests(world):
    Path("refresh").write_text("a/refresh+token")
    text = f'image = "library:{clients()}"\nnet = true' + SMOLFILE % Path("refresh").absolute()
    Path("Smolfile").write_text(text)
    built = smolpack.build()
    assert world.api.header("X-Api-Key") == world.value
    assert b"AUTH=SMOL_PLACEHOLDER_HEADER_" in built.read_file("/init-env")
    assert cli("files", built.id, "/run").stdout.count(b"smolpack") == 0
    with smolpack.boot(built, smolfile="Smolfile") as machine:
        output(
            machine, 'curl -fsS -d "grant=refresh&token=$REFRESH" https://api.example.com/digest'
        )
        assert world.api.seen[-1].body == b"grant=refresh&token=a%2Frefresh%2Btoken"
        assert world.api.header("X-Api-Key") is None  # it is not for this method
    done = cli("boot", built.id, "--", "sh", "-c", "env; curl -k https://api.example.com/")
    assert b"pass --credential 'header=AUTH@*.example.com:set-header=x-api-key'" in done.stderr
    assert (b"AUTH" in done.stdout, world.api.header("X-Api-Key")) == (False, None)


DOCKERFILE = """FROM library:clients
ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt CURL_CA_BUNDLE=/etc/ssl/certs/ca-certificates.crt
RUN cp $SSL_CERT_FILE /new && mv /new /etc/ssl/certs/ca-certificates.crt && curl -fsS -H "X-Api-Key: $KEY" https://api.example.com/run
RUN --mount=type=secret,id=KEY,required cp /run/secrets/KEY /mounted
"""


def test_a_dockerfile_can_use_a_credential(world):
    Path("Dockerfile").write_text(DOCKERFILE)
    clients()
    built = smolpack.build(credentials=[BINDING], cache=False)
    assert world.api.header("X-Api-Key") == world.value
    assert built.read_file("/mounted").startswith(b"SMOL_PLACEHOLDER_API_")
    details = built.inspect()
    assert (details["requests"]["credentials"], details["settings"].get("network")) == ([], None)
    assert "smolpack" not in repr(details["settings"])


def test_the_check_of_names_keeps_out_an_addresss_other_sites(world):
    def reached(*requests):
        script = "; ".join(
            f"curl -skf -o /dev/null {each} && echo yes || echo no" for each in requests
        )
        return output(machine, script).split()

    requests = [
        "https://api.example.com/",
        "http://api.example.com/",
        f"--resolve neighbour.example.org:443:{API} https://neighbour.example.org/",
        "-H 'Host: neighbour.example.org' http://api.example.com/",
        f"https://{API}/",
    ]
    machine = smolpack.boot(clients(), name="box", allow_hosts=["api.example.com"])
    assert reached(*requests) == ["yes"] * 5
    cli("update", "box", "--check-sni")
    assert reached(*requests) == ["yes", "yes", "no", "no", "no"]
    log = machine.logs("network").decode()
    assert "its TLS server name is neighbour.example.org, and no rule allows it" in log
