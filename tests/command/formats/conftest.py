"""These tests run the command from the build folder, with NumPy and safetensors as judges."""

import io
import json
import os
import subprocess
import uuid
from pathlib import Path

import numpy as np
import pytest

BUILD = Path.cwd()


class Command:
    build = BUILD
    program = str(BUILD / "tools/.libs/tenshm")

    def run(self, *arguments, stdin=b"", **options):
        command = [self.program, *map(str, arguments)]
        return subprocess.run(command, input=stdin, capture_output=True, timeout=60, **options)

    def __call__(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options))

    def load(self, *arguments, **options):
        """Loads the dataset "set", and gives its arrays' names."""
        loaded = self.json("load", "set", "--replace", *arguments, **options)
        return [array["name"] for array in loaded["arrays"]]

    def assert_holds(self, expected, array="data", name="set"):
        found = np.load(io.BytesIO(self("dump", name, array, "--npy")), max_header_size=1 << 20)
        if expected.dtype.names is None:
            expected = expected.astype(expected.dtype.newbyteorder("<"))
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(found, expected)

    def fails(self, text, *arguments, **options):
        done = self.run(*arguments, **options)
        assert (done.returncode, done.stderr.count(b"\n")) == (1, 1), done.stderr
        assert text in done.stderr.decode()

    def refuses(self, content, text, *options):
        """Loading `content` from a file or a pipe fails with one line, and leaves nothing."""
        Path("bad").write_bytes(content)
        self.fails(text, "load", "bad", "bad", *options)
        self.fails(text, "load", "bad", "-", *options, stdin=content)
        assert not self.files()

    def is_sanitized(self):
        return b"__asan_init" in Path(self.program).read_bytes()

    def files(self):
        return list(Path("/dev/shm").glob(f"tenshm.{os.environ['TENSHM_NAMESPACE']}.[!.]*"))


@pytest.fixture
def tenshm(monkeypatch, tmp_path):
    """The command, in a namespace and a folder of the test's own."""
    monkeypatch.setenv("TENSHM_NAMESPACE", f"test-{uuid.uuid4().hex[:12]}")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / ".libs"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    command = Command()
    yield command
    for listed in command.json("ls"):
        command("rm", "--", listed["name"])
