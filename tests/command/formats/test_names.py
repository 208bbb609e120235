"""Names, array names and metadata stay text, in every verb."""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest
from writers import entry, safetensors_by_hand

UNSAFE = re.compile("[\0-\t\v-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
NASTY = '\x1b]0;x\a\r\x9b\u202e"\\%n/../'
ODD_NAMES = ["two words ", "a..b.", "训练-данные-بيانات", "-%s%n\"'\\$(x)*", "é" * 80]
BAD_NAMES = [
    "",
    "a/b",
    "../a",
    ".a",
    "a@b",
    "a:b:c",
    "\x1b[2J",
    "a\nb",
    "\x9b",
    "\u202ea",
    "\udcff",
]
DENSE = ["--device", "cpu", "--activation", "relu"]


def text_of(done):
    text = (done.stdout + done.stderr).decode()
    assert not UNSAFE.search(text), text
    return text


def write(path, array, metadata=None):
    header = {array: entry("F32", [1, 1], 0, 4), "__metadata__": metadata or {}}
    Path(path).write_bytes(safetensors_by_hand(header, bytes(4)))


@pytest.mark.parametrize("name", ODD_NAMES)
def test_odd_names_work(tenshm, name):
    def run(verb, *operands, options=()):
        done = tenshm.run(verb, *options, "--", *operands)
        assert done.returncode == 0, done.stderr
        return text_of(done)

    write(NASTY[:6], NASTY, {NASTY: NASTY})
    assert name in run("load", name, NASTY[:6])
    assert name in run("ls")
    assert name in run("info", name)
    assert Path(run("path", name)[:-1]).parent == Path("/dev/shm")
    run("dump", name)
    run("dump", name, NASTY)
    run("save", name, NASTY[:6] + ".safetensors")
    described = json.loads(run("info", name, options=["--json"]))
    assert (described["name"], described["metadata"]) == (name, {NASTY: NASTY})
    assert described["arrays"][0]["name"] == NASTY
    assert [listed["name"] for listed in json.loads(run("ls", options=["--json"]))] == [name]
    run("rm", name)
    assert not tenshm.files()


def test_odd_names_work_in_the_verbs_on_models(tenshm):
    name = ODD_NAMES[2] + " %n"
    write("model", NASTY + ".weight", {NASTY: NASTY})
    write("rows", NASTY)
    tenshm("load", "rows", "rows")
    assert name in text_of(tenshm.run("publish", name, "model"))
    done = tenshm.run("eval", name, "rows", "--input", NASTY, "--workers", 1, *DENSE)
    assert (done.returncode, "rows" in text_of(done)) == (0, True)
    command = [tenshm.program, "serve", name, *DENSE]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        try:
            assert name in server.stdout.readline().decode()
            assert name in text_of(tenshm.run("top"))
            assert name in [listed["name"] for listed in tenshm.json("top")["objects"]]
        finally:
            server.send_signal(signal.SIGINT)


@pytest.mark.parametrize("name", [*BAD_NAMES, "é" * 81])
def test_bad_names_are_refused_in_one_safe_line(tenshm, name):
    write("file", "x")
    for verb, *rest in [
        ("load", "file"),
        ("publish", "file", "--device", "cpu"),
        ("save", "out.safetensors"),
        ("eval", "rows", "--input", "x", *DENSE),
        ("serve", *DENSE),
        *((verb,) for verb in ("info", "path", "dump", "rm", "tail")),
    ]:
        done = tenshm.run(verb, name, *rest)
        assert (done.returncode, text_of(done).count("\n")) == (1, 1), done.stderr
        assert b"name" in done.stderr
    assert not tenshm.files()


def test_errors_quote_arrays_and_metadata_safely(tenshm):
    write("tensor", NASTY)
    write("note", "weight", {"output_activation": NASTY})
    tenshm("load", "rows", "tensor")
    for file in ("tensor", "note"):
        tenshm("publish", file, file)
    for arguments in [
        ("serve", "tensor", *DENSE),
        ("serve", "note", *DENSE),
        ("publish", "note", "tensor"),
        ("dump", "rows", "x"),
        ("eval", "note", "rows", "--input", "x", *DENSE),
        ("load", "other", NASTY),
        ("run", "-n", 1, "--", NASTY),
        (NASTY,),
    ]:
        done = tenshm.run(*arguments)
        assert (done.returncode != 0, "]0;x" in text_of(done)) == (True, True), done.stderr
