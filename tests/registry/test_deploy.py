"""Runs CNCF Distribution with the config files in registry/deploy."""

import base64
import ipaddress
import json
import os
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path

import bcrypt
import pytest
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import smolpack
from helpers import eventually, free_port, need, noise, run
from helpers.downloads import PROJECT
from helpers.seaweed import ACCESS_KEY, BUCKET, SECRET_KEY, running
from smolpack.api.registries import serve

LOGIN = ("alice", "open sesame")


@pytest.fixture
def secrets(monkeypatch):
    """Writes htpasswd, and tls.crt and tls.key for 127.0.0.1."""
    monkeypatch.setenv("SSL_CERT_FILE", os.path.abspath("tls.crt"))
    hashed = bcrypt.hashpw(LOGIN[1].encode(), bcrypt.gensalt(4)).decode()
    Path("htpasswd").write_text(f"{LOGIN[0]}:{hashed}\n")
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    Path("tls.crt").write_bytes(certificate.public_bytes(pem))
    Path("tls.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )


def log_in(address):
    config = Path(os.environ["DOCKER_CONFIG"]) / "config.json"
    config.parent.mkdir(exist_ok=True)
    auth = base64.b64encode(":".join(LOGIN).encode()).decode()
    config.write_text(json.dumps({"auths": {address: {"auth": auth}}}))


@pytest.fixture
def deploy(request, secrets):
    """Call it to start Distribution with one of the files, and to log in to it."""
    need("docker-registry")

    def start(storage, *, tls):
        address = f"127.0.0.1:{free_port()}"
        settings = {
            "HTTP_ADDR": address,
            "AUTH_HTPASSWD_PATH": "htpasswd",
            "HTTP_TLS_CERTIFICATE": "tls.crt" if tls else "",
            "HTTP_TLS_KEY": "tls.key" if tls else "",
        }
        if storage == "disk":
            settings["STORAGE_FILESYSTEM_ROOTDIRECTORY"] = os.path.abspath("data")
        else:
            settings["STORAGE_S3_REGIONENDPOINT"] = request.getfixturevalue("s3").meta.endpoint_url
            settings["STORAGE_S3_ACCESSKEY"] = ACCESS_KEY
            settings["STORAGE_S3_SECRETKEY"] = SECRET_KEY
            if tls:  # our SeaweedFS has none, and a client does not follow a redirect out of TLS
                settings["STORAGE_REDIRECT_DISABLE"] = "true"
        environment = {f"REGISTRY_{name}": value for name, value in settings.items()}
        environment |= {"PATH": os.environ["PATH"], "AWS_EC2_METADATA_DISABLED": "true"}
        command = ["docker-registry", "serve", PROJECT / f"registry/deploy/{storage}.yml"]
        process = stack.enter_context(running(command, "log", env=environment))

        def wants_a_password():
            assert process.poll() is None, Path("log").read_text()
            try:
                url = f"{'https' if tls else 'http'}://{address}/v2/"
                return requests.get(url, verify="tls.crt").status_code == 401
            except requests.ConnectionError:
                return False

        eventually(wants_a_password)
        log_in(address)
        return address

    with ExitStack() as stack:
        yield start


def round_trip(address, tiny, new_home):
    bundle = tiny({"data": noise(20_000_000)})
    pushed = smolpack.push([bundle], f"{address}/team/agent:v1")
    new_home()
    smolpack.pull(f"{address}/team/agent:v1")
    assert smolpack.check().ids == [bundle.id]
    return bundle.id, pushed.digest


@pytest.mark.parametrize("storage", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_bundle_is_pushed_pulled_and_deleted(storage, deploy, tiny, new_home):
    address = deploy(storage, tls=True)
    _, digest = round_trip(address, tiny, new_home)
    url = f"https://{address}/v2/team/agent/manifests/{digest}"
    assert requests.delete(url, auth=LOGIN, verify="tls.crt").status_code == 202
    assert Path("data").exists() == (storage == "disk")


@pytest.mark.slow  # SeaweedFS is slow to start
def test_clients_are_sent_to_the_bucket(deploy, s3, tiny, new_home):
    address = deploy("s3", tls=False)
    bundle_id, _ = round_trip(address, tiny, new_home)
    url = f"http://{address}/v2/team/agent/blobs/{bundle_id}"
    answer = requests.get(url, auth=LOGIN, allow_redirects=False)
    assert answer.headers["Location"].startswith(f"{s3.meta.endpoint_url}/{BUCKET}/")


def test_our_server_takes_the_same_certificate_and_passwords(secrets, tiny, new_home):
    need("oras")
    with serve("127.0.0.1:0", htpasswd="htpasswd", tls_cert="tls.crt", tls_key="tls.key") as server:
        with pytest.raises(smolpack.TransferError):
            smolpack.push([tiny()], f"{server.address}/team/agent:v1")
        log_in(server.address)
        bundle_id, _ = round_trip(server.address, tiny, new_home)
        remote = f"{server.address}/team/agent:v1"
        run("oras", "cp", "--to-oci-layout", "--from-ca-file", "tls.crt", remote, "copy:v1")
    assert smolpack.check("oci:copy:v1").ids == [bundle_id]
