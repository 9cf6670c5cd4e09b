"""A real S3 server, a real MLflow server, and a stand-in for Google Cloud Storage."""

import json
import os
import random
import shutil
import socket
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from pyarrow import fs

from hosts import Running

KEY, SECRET = "distlm-test", "not-a-real-secret"


class Server:
    def stop(self):
        with suppress(psutil.NoSuchProcess):
            root = psutil.Process(self.running.process.pid)
            for process in [root, *root.children(recursive=True)]:
                process.kill()
        self.running.process.wait()

    @contextmanager
    def frozen(self):
        """Connections are accepted, and nothing is answered."""
        process = psutil.Process(self.running.process.pid)
        process.suspend()
        try:
            yield
        finally:
            process.resume()


class Gcs(Server):
    def __init__(self):
        self.port = random.SystemRandom().randrange(20000, 28000)
        self.running = Running([sys.executable, Path(__file__).with_name("gcs.py"), self.port])
        self.running.until(self._answers)
        self.files = fs.FileSystem.from_uri(self.uri(""))[0]

    def uri(self, key):
        """Without `anonymous`, Google's client would ask a metadata address for credentials."""
        return f"gs://anonymous@corpora/{key}?endpoint_override=127.0.0.1:{self.port}&scheme=http"

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True


class S3(Server):
    """SeaweedFS, with the bucket `corpora`."""

    more_options = ""

    def __init__(self, folder, address="127.0.0.1"):
        if not shutil.which("weed"):
            pytest.skip("needs SeaweedFS's `weed` on the PATH; conda-forge has it")
        self._folder, self._address = folder, address
        self.port = random.SystemRandom().randrange(11000, 19000)  # its sockets in /tmp are named by port
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{address}:{self.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        user = {
            "name": "test",
            "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
            "actions": ["Admin"],
        }
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        self.files = fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=self.env["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        )
        self.start()

    def uri(self, key):
        return f"s3://corpora/{key}"

    def start(self):
        # Left alone, it binds the machine's own address, and opens a port for an Iceberg catalogue.
        options = f"""
            -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none
            -master.volumeSizeLimitMB=64 -volume.max=64 -volume.minFreeSpace=10MiB -volume.preStopSeconds=0
            -filer -filer.localSocket=/run/filer.sock
            -s3 -s3.ip.bind={self._address} -s3.port.iceberg=0 -s3.localSocket=/run/s3.sock
            -s3.port={self.port} -master.port={self.port + 1} -volume.port={self.port + 2}
            -filer.port={self.port + 3} -s3.config=users.json {self.more_options}
        """
        self.running = Running(["weed", "server", "-dir=.", *options.split()], cwd=self._folder)
        self.put("corpora/ready", b"ready")

    def shut_down(self):
        """Unlike `stop`, this keeps what is stored, and takes half a minute."""
        self.running.process.terminate()
        self.running.process.wait()

    def put(self, path, content):
        def stored():
            with suppress(OSError):
                socket.create_connection((self._address, self.port)).close()
                if self.files.get_file_info("corpora").type == fs.FileType.NotFound:
                    self.files.create_dir("corpora")
                with self.files.open_output_stream(path, compression=None) as sink:
                    sink.write(content)
                return True

        self.running.until(stored)


class Mlflow(Server):
    def __init__(self, store, port=5000):
        self.uri = f"http://127.0.0.1:{port}"
        options = f"--host 127.0.0.1 --port {port} --workers 1 --no-serve-artifacts --backend-store-uri"
        command = [sys.executable, "-m", "mlflow", "server", *options.split(), store]
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.running = Running(command, env, cwd=os.environ["HOME"])
        self.running.until(self._answers)

    def _answers(self):
        with suppress(OSError), urllib.request.urlopen(f"{self.uri}/health"):
            return True
