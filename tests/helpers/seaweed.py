"""SeaweedFS, as an S3 service on loopback."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from helpers import eventually, free_port, noise

ACCESS_KEY, SECRET_KEY = "dummy-access", "dummy-secret"
BUCKET = "example-bundles"


def settings(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
    }


@contextmanager
def running(command, log, **options):
    with open(log, "wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def seaweed(folder):
    """Yields a client of a SeaweedFS that has the bucket."""
    keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
    identity = {"name": "registry", "credentials": [keys], "actions": ["Admin", "Read", "Write"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    free = set()
    while len(free) < 8:
        free.add(free_port())
    services = ("master", "volume", "filer", "s3")
    ports = {f"{each}.port{kind}": free.pop() for each in services for kind in ("", ".grpc")}
    flags = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.peers": "none",  # so it holds no election
        "master.volumeSizeLimitMB": 1024,
        "volume.minFreeSpace": "100MiB",
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    client = boto3.client(
        "s3",
        region_name="us-east-1",
        endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
        aws_access_key_id=ACCESS_KEY,
        aws_secret_access_key=SECRET_KEY,
        config=Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy"),
    )

    def is_ready():
        assert weed.poll() is None, (folder / "log").read_text()
        try:
            if not client.list_buckets()["Buckets"]:
                client.create_bucket(Bucket=BUCKET)
            # It takes one object at once, and holds up the next until it has run for 15 s.
            return [client.put_object(Bucket=BUCKET, Key=key, Body=noise(5000)) for key in "ab"]
        except (BotoCoreError, ClientError):
            return False

    command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    with running(command, folder / "log", cwd=folder, env=environment) as weed:
        eventually(is_ready, 90)
        yield client
    for each in services:  # no flag moves these
        Path(f"/tmp/seaweedfs-{each}-grpc-{ports[f'{each}.port.grpc']}.sock").unlink(
            missing_ok=True
        )
