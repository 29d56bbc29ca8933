"""Real guests, and test hosts at the far end of a veth pair. `test_traffic.py` runs this."""

import re
import socket
import subprocess
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import smolpack
from helpers import (
    SMALL_MACHINE,
    SMOLPACK,
    cli,
    cli_json,
    eventually,
    free_port,
    make_tar,
    run,
    tar_file,
    tar_symlink,
)
from helpers.downloads import DEBIAN, DEBIAN_CLIENTS
from helpers.far_side import HOST, far_network
from network import far_hosts
from smolpack.guest import sockets
from smolpack.machine.network_link import Link

NAMED, OTHER, DENIED = (f"192.0.2.{number}" for number in (7, 8, 9))
PRIVATE, UNLISTED, GATEWAY = "192.168.77.7", "192.168.77.8", "10.0.2.2"
FAR = [NAMED, OTHER, DENIED, PRIVATE, UNLISTED]
NAMES = {
    "example.com": NAMED,
    "www.example.com": NAMED,
    "example.org": OTHER,
    "private.example.com": UNLISTED,
    "loopback.example.com": "127.0.0.1",
    "host.example.com": HOST,
}
OPEN, CLOSED = 8001, 8002  # ports that are served on every address of the host's
LONG_TEXTS = [f"{number}" * 200 for number in range(10)]
DNSMASQ = [
    *("dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"),
    *("--bind-interfaces", f"--listen-address={NAMED}", "--local=/example.com/example.org/"),
    "--mx-host=example.com,mail.example.com,10",
    "--srv-host=_db._tcp.example.com,db.example.com,5432",
    "--txt-record=example.com,short text",
    "--txt-record=example.org,not allowed",
    *(f"--txt-record=long.example.com,{each}" for each in LONG_TEXTS),
    f"--host-record=target.example.com,{NAMED},2001:db8::7",
    "--cname=alias.example.com,target.example.com",
]


@pytest.fixture(scope="module", autouse=True)
def far(tmp_path_factory):
    with far_network(tmp_path_factory.mktemp("etc"), FAR, NAMES, name_server=NAMED) as far:
        for each in FAR:
            far.call(far_hosts.start, each, [80, 81] + [53] * (each != NAMED), [5000, 5001])
        far_hosts.start("0.0.0.0", [OPEN, CLOSED], [CLOSED])
        with far.running(*DNSMASQ, listens_at=(NAMED, 53)):
            yield far


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def links(monkeypatch):
    """Each link, as it is plugged in."""
    seen, plug = [], Link.plug
    monkeypatch.setattr(Link, "plug", lambda link: seen.append(link) or plug(link))
    return seen


def smolfile(text):
    Path("Smolfile").write_text(SMALL_MACHINE + text)
    return "Smolfile"


def reached(machine, *targets):
    """Which of them answer. A refusal that hung would run into the time-out."""
    script = (
        f"for each in {' '.join(targets)}; do wget -qO /dev/null http://$each/ && echo $each; done"
    )
    result = machine.exec(script, timeout=60)
    assert not result.timed_out
    return result.stdout.decode().split()


def fetch(port, address="127.0.0.1"):
    with socket.create_connection((address, port), timeout=30) as connection:
        connection.sendall(b"GET /passwd HTTP/1.0\r\n\r\n")
        return connection.makefile("rb").read()


def test_by_default_there_is_no_device():
    with smolpack.boot("busybox") as machine:
        assert machine.exec("ls /sys/class/net").stdout == b"lo\n"


def test_an_open_network_reaches_public_addresses_only():
    rules = f'[network]\ndeny_cidrs = ["{DENIED}"]\nallow_private = ["{PRIVATE}"]'
    with smolpack.boot("busybox", smolfile=smolfile(rules), allow_loopback=[OPEN]) as machine:
        allowed = ["example.org", NAMED, PRIVATE, f"{GATEWAY}:{OPEN}"]
        hosts_own = [GATEWAY, "10.0.2.3", HOST, "loopback.example.com", "host.example.com"]
        refused = [DENIED, UNLISTED, "absent.example.com", *(f"{at}:{CLOSED}" for at in hosts_own)]
        assert reached(machine, *allowed, *refused) == allowed
        pings = [machine.exec(f"ping -c1 -W{wait} {at}") for at, wait in ((NAMED, 30), (DENIED, 1))]
        assert [each.exit_code for each in pings] == [0, 1]
        large = machine.exec("wget -qO- http://example.com/large").stdout
        assert large == bytes(range(256)) * 20_000
        assert b"inet6" not in machine.exec("ip address show eth0").stdout

        gained = f"192.0.2.2:{CLOSED}"
        run("ip", "address", "add", "192.0.2.2/24", "dev", "near")
        assert reached(machine, gained) == []


def test_root_in_the_guest_cannot_get_round_a_list(monkeypatch):
    asked, real = [], socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *call: asked.append(call[0]) or real(*call))
    with smolpack.boot("busybox", allow_hosts=["example.com"]) as machine:
        refused = ["example.org", OTHER, "private.example.com", UNLISTED, f"{NAMED}:53"]
        assert reached(machine, NAMED, "www.example.com", *refused) == ["www.example.com"]
        assert b"refused" in machine.exec(f"nc {OTHER} 80").stderr

        spawn = partial(machine._spawn, stop_after=False)  # as for `ssh -L`
        with sockets.connect(spawn, ("www.example.com", 80)) as connection:
            connection.write(b"GET / HTTP/1.0\r\n\r\n")
            assert b"".join(each.data for each in connection).endswith(NAMED.encode())
        for host, problem in [("example.org", "cannot find"), (OTHER, "refused")]:
            with pytest.raises(smolpack.Error, match=problem):
                sockets.connect(spawn, (host, 80))

        changes = [
            f"echo {OTHER} example.com >> /etc/hosts; echo nameserver {NAMED} > /etc/resolv.conf",
            "ip route replace default via 10.0.2.3",
            "ip route replace default dev eth0",
        ]
        for change in changes:
            assert machine.exec(change).exit_code == 0
            assert reached(machine, "example.com", "example.org", OTHER, NAMED) == [NAMED]

        moved = "ip address flush eth0; ip address add 10.0.2.99/24 dev eth0; ip route add default dev eth0"
        assert machine.exec(moved).exit_code == 0
        assert b"timed out" in machine.exec(f"nc -w1 {NAMED} 80").stderr
    assert set(asked) == {b"www.example.com", b"private.example.com"}


def test_a_published_port_with_no_network_can_only_reply(links):
    port = free_port()
    with smolpack.boot("busybox", ports=[f"{port}:80"]) as machine:
        link = links[-1]
        machine.exec("httpd -h /etc")
        assert reached(machine, NAMED, "example.com", f"{GATEWAY}:{CLOSED}") == []
        assert link.traffic == 0
        assert b"root:x:0" in fetch(port)
        assert link.traffic > 0
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((HOST, port))
        with pytest.raises(smolpack.LaunchError, match=f"port {port}/tcp: it is already in use"):
            smolpack.boot("busybox", ports=[f"{port}:80"])
    assert "network" not in [thread.name for thread in threading.enumerate()]


UDP_PROGRAM = """
import socket, sys
for target in sys.argv[1:]:
    host, port = target.split(":")
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(30)
        try:
            client.connect((host, int(port)))
            client.send(b"abc")
            print(len(client.recv(9000)))
        except OSError as error:
            print(error.strerror)
with socket.socket(type=socket.SOCK_DGRAM) as server:
    server.bind(("", 7000))
    open("/tmp/listening", "w").close()
    for _ in range(2):
        data, sender = server.recvfrom(100)
        server.sendto(data.upper(), sender)
"""


def test_udp_from_debian(far):
    rules = f'[network]\nallow_hosts = ["example.com"]\nallow_udp = ["{NAMED}:53-5000", "0.0.0.0/0:{CLOSED}"]'
    port, results = free_port(), []
    targets = [
        "example.com:5000",
        f"{NAMED}:5001",
        f"{NAMED}:53",
        f"{OTHER}:5000",
        f"{GATEWAY}:{CLOSED}",
    ]
    with (
        smolpack.boot(
            image=DEBIAN, smolfile=smolfile(rules), ports=[f"0.0.0.0:{port}:7000/udp"]
        ) as machine,
        socket.socket(type=socket.SOCK_DGRAM) as near,
        far.call(socket.socket, type=socket.SOCK_DGRAM) as distant,
    ):
        command = ["python3", "-c", UDP_PROGRAM, *targets]
        program = threading.Thread(target=lambda: results.append(machine.exec(command)))
        program.start()
        eventually(lambda: machine.exec("test -e /tmp/listening").exit_code == 0, 60)
        for client, address in ((near, "127.0.0.1"), (distant, HOST)):
            client.settimeout(30)
            client.sendto(b"hello", (address, port))
            assert client.recv(100) == b"HELLO"
        program.join()
    assert results[0].stdout.decode().splitlines() == ["3000", *["No route to host"] * 4]


@pytest.mark.parametrize(
    ("member", "is_kept"),
    [
        (tar_file("etc/resolv.conf", b"nameserver 192.0.2.53\n"), True),
        (tar_symlink("etc/resolv.conf", "../run/systemd/resolve/stub-resolv.conf"), True),
        (tar_symlink("etc/resolv.conf", "/no/such/file"), False),
    ],
    ids=["stale", "a link into /run", "a link to nowhere"],
)
def test_the_images_resolv_conf_is_covered(member, is_kept):
    with smolpack.boot("busybox") as machine:
        busybox = machine.exec("cat /bin/busybox").stdout
    image = make_tar("image.tar", [member, tar_file("busybox", busybox, mode=0o755)])
    with smolpack.boot(image=image, smolfile=smolfile("net = true")) as machine:
        assert machine.exec(["/busybox", "wget", "-qO-", "example.com"]).stdout == NAMED.encode()
        # Init's folder is the one place from which the disks can be seen apart.
        delta = machine.exec(["/busybox", "find", "/proc/1/cwd/disks/delta/upper/"]).stdout
        assert b"etc/hosts" in delta
        assert (b"resolv.conf" not in delta) == is_kept


def test_init_has_the_smolfiles_network():
    steps = 'init = ["wget -qO /got example.com", "! wget -q example.org"]\n'
    built = smolpack.build(smolfile(steps + '[network]\nallow_hosts = ["example.com"]'))
    with smolpack.boot(built, net=False) as machine:
        assert machine.exec("cat /got").stdout == NAMED.encode()


def test_a_download_is_traffic(links):
    with smolpack.boot("busybox", net=True) as machine:
        link = links[-1]
        machine.spawn(f"wget -qO /dev/null {NAMED}/drip")
        assert eventually(lambda: link.traffic > 10)


def test_update_cuts_what_it_withdraws_and_the_log_says_so():
    def shell(script, code=0):
        return cli("exec", "box", "--timeout", "1m", "--", "sh", "-c", script, code=code).stdout

    def downloads():
        return shell("ps | grep -c '[w]get -qO'; true").strip()

    cli("create", "busybox", "--name", "box", "--allow-host", "example.com")
    try:
        shell("wget -q example.org", code=1)
        cli("update", "box", "--allow-cidr", OTHER)
        shell(
            f"for url in example.com/drip example.com/silence {OTHER}/drip; do "
            "n=$((n + 1)); wget -qO /tmp/$n $url >/dev/null 2>&1 & done; "
            "until [ -s /tmp/1 -a -s /tmp/2 -a -s /tmp/3 ]; do sleep 0.1; done"
        )
        cli("update", "box", "--remove-allow-host", "example.com")
        eventually(lambda: downloads() == b"1")
        shell(f"wget -q {NAMED}", code=1)
        log = cli("logs", "box", "--network").stdout.decode()
    finally:
        cli("rm", "-f", "box")
    assert "refused dns example.org: no rule allows it" in log
    assert f"refused tcp {NAMED}:80: its rule was removed" in log
    assert f"refused tcp {NAMED}:80: no rule allows it" in log


def test_every_kind_of_record_for_allowed_names():
    def answers(*questions):
        script = "; ".join(f"host -W 30 -t {each}" for each in questions)
        return machine.exec(script).stdout.decode()

    rules = smolfile('[network]\nallow_hosts = ["example.com"]')
    with smolpack.boot(image=DEBIAN_CLIENTS, smolfile=rules) as machine:
        assert answers("MX example.com", "SRV _db._tcp.example.com", "TXT example.com") == (
            "example.com mail is handled by 10 mail.example.com.\n"
            "_db._tcp.example.com has SRV record 0 0 5432 db.example.com.\n"
            'example.com descriptive text "short text"\n'
        )
        assert "is an alias for target.example.com." in answers("CNAME alias.example.com")
        too_long_for_a_datagram = answers("TXT long.example.com")
        assert all(each in too_long_for_a_datagram for each in LONG_TEXTS)
        assert answers("TXT example.org", "MX absent.example.com").count("NXDOMAIN") == 2
        assert "has no AAAA record" in answers("AAAA target.example.com")
        assert NAMED in answers("A www.example.com")  # only /etc/hosts has this one


def test_a_rule_can_name_a_port():
    with smolpack.boot("busybox", allow_hosts=["example.com:81", f"{OTHER}:80"]) as machine:
        targets = ["example.com", "example.com:81", "www.example.com:81", OTHER, f"{OTHER}:81"]
        assert reached(machine, *targets) == ["example.com:81", "www.example.com:81", OTHER]


@pytest.fixture
def box():
    yield "box"
    cli("rm", "-f", "box")


def is_open(port, address="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


def test_a_listening_address_and_a_free_port(far):
    with smolpack.boot("busybox", ports=[f"{HOST}:0:80", "0:80"]) as machine:
        machine.exec("httpd -h /etc")
        public, local = machine.ports
        assert [each.address for each in machine.ports] == [HOST, "127.0.0.1"]
        assert b"root:x:0" in far.call(fetch, public.host, HOST)
        assert b"root:x:0" in fetch(local.host)
        assert not is_open(public.host)
        assert not far.call(is_open, local.host, HOST)
        assert reached(machine, NAMED) == []
    with pytest.raises(smolpack.LaunchError, match=f"this host has no address {NAMED}"):
        smolpack.boot("busybox", ports=[f"{NAMED}:0:80"])


@pytest.mark.parametrize("flags", [[], ["--net"]], ids=["no device", "a device"])
def test_ports_change_at_once_and_ps_tells_the_truth(box, flags):
    def ps():
        return cli_json("ps", box)[0]

    cli("boot", "busybox", "--name", box, "-d", *flags, "--", "httpd", "-f", "-h", "/etc")
    cli("exec", box, "--", "sh", "-c", "until wget -qO /dev/null localhost/passwd; do :; done")
    assert b"next start" not in cli("update", box, "-p", "0:80").stderr
    (port,) = (each["host"] for each in ps()["ports"])
    assert b"root:x:0" in fetch(port)
    assert f"{port}:80" in cli("ps").stdout.decode()
    assert b"already in use" in cli("update", box, "-p", f"{OPEN}:80", code=1).stderr
    assert ps()["grants"]["ports"] == ["0:80"]

    cli("suspend", box)
    assert (ps()["ports"], is_open(port)) == ([], False)
    cli("start", box)
    (port,) = (each["host"] for each in ps()["ports"])
    with socket.create_connection(("127.0.0.1", port), timeout=30) as quiet:
        assert b"root:x:0" in fetch(port)
        cli("update", box, "--remove-port", "0:80")
        with suppress(ConnectionResetError):
            assert quiet.recv(1) == b""
    assert (ps()["ports"], is_open(port)) == ([], False)

    cli("update", box, "--allow-host", "example.com", "-p", "0:7000/udp")
    assert (bool(ps()["pending"]), bool(ps()["ports"])) == (not flags, bool(flags))
    assert (b"needs a restart for the network" in cli("ps").stdout) == (not flags)


def test_forward_reaches_a_server_on_the_guests_loopback(box):
    port = free_port()
    cli("create", "busybox", "--name", box, "-p", f"{port}:80")
    cli("exec", box, "--", "httpd", "-p", "127.0.0.1:80", "-h", "/etc")
    with suppress(ConnectionResetError):
        assert fetch(port) == b""
    assert (
        b"published port 80: nothing in the guest listens" in cli("logs", box, "--network").stdout
    )

    command = [*SMOLPACK, "forward", box, "0:80", "0:81"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as forward:
        try:
            served, unserved = (
                int(re.search(rb":(\d+)", forward.stdout.readline())[1]) for _ in "ab"
            )
            assert b"root:x:0" in fetch(served)
            with suppress(ConnectionResetError):
                assert fetch(unserved) == b""
            assert (
                b"port 81 of localhost in the machine: Connection refused"
                in forward.stderr.readline()
            )
        finally:
            forward.terminate()
    assert (forward.returncode, is_open(served)) == (0, False)

    with smolpack.boot("busybox") as machine, machine.forward(["0:80"]) as forwarding:
        machine.exec("httpd -p 127.0.0.1:80 -h /etc")
        assert b"root:x:0" in fetch(forwarding.ports[0].host)


def test_a_quiet_inbound_connection_keeps_a_machine_awake(box):
    port = free_port()
    machine = smolpack.boot("busybox", name=box, ports=[f"{port}:80"])
    machine.exec("httpd -h /etc")
    with socket.create_connection(("127.0.0.1", port), timeout=30):
        fetch(port)  # so the earlier connection has been accepted too
        machine.update(idle_timeout=1)
        assert not machine.wait(timeout=6)
    assert machine.wait(timeout=60)
    assert machine.info().stop_reason == "idle"
