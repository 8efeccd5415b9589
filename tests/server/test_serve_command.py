"""`tinyengine serve` as a process: how it starts, and how it ends."""

import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from tests.server.raw import ENDLESS, JSON, PATIENCE, ask, error_of, send, wait_until
from tinyengine.cli import serve
from tinyengine.cli.main import main

pytest.importorskip("fastapi")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=lambda how: how.name)
def test_a_signal_ends_it_cleanly_with_requests_open(text_model, how):
    flags = "--port 0 --served-model-name toy --dtype float64 --device cpu --max-num-seqs 1"
    command = [sys.executable, "-m", "tinyengine", "serve", "--model", text_model, *flags.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    headers = JSON | {"Authorization": "Bearer sesame"}
    with subprocess.Popen(command, env=os.environ | {serve.KEY_VARIABLE: "sesame"}, **pipes) as it:
        try:
            line = it.stdout.readline()
            port = int(re.fullmatch(r"Serving toy at http://127\.0\.0\.1:(\d+)/v1\n", line)[1])
            assert ask(port, "/v1/models?key=sesame")[0] == 401
            many = ENDLESS | {"n": 100}
            stream = send(port, "/v1/completions", many | {"stream": True}, headers).getresponse()
            assert stream.readline().startswith(b"data: ")
            plain = send(port, "/v1/completions", many, headers)
            queued = re.compile(r"waiting_requests [12]\d\d")
            wait_until(lambda: queued.search(ask(port, "/metrics", headers=headers)[1]))
            it.send_signal(how)
            response = plain.getresponse()
            assert error_of(response.status, response.read()) == (
                503,
                "the server is shutting down",
            )
            assert b"shutting down" in stream.read()
            assert (it.communicate(timeout=PATIENCE), it.returncode) == (("", ""), 0)
        finally:
            it.kill()


def test_a_port_in_use_is_one_line_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert main(["serve", "--model", "./missing", "--port", str(port)]) == 2
    assert re.fullmatch(f"tinyengine: .*127.0.0.1:{port}: .* in use.*\n", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--api-key", ""], "not empty"), (["--apikey=sesame"], "--api-key"), (["--port=-1"], "port")],
)
def test_a_bad_flag_is_named_and_a_key_is_not_repeated(capsys, flags, cause):
    assert main(["serve", *flags]) == 2
    error = capsys.readouterr().err
    assert cause in error and "sesame" not in error


@pytest.mark.parametrize(("key", "warns"), [([], True), (["--api-key", "sesame"], False)])
def test_another_host_without_a_key_warns(toy, capsys, monkeypatch, key, warns):
    class Public(socket.socket):  # it is never bound
        def getsockname(self):
            return "192.0.2.1", 8000

    monkeypatch.setattr(serve, "_listen", lambda host, port: Public())
    monkeypatch.setattr(signal, "signal", lambda *args: None)
    assert main(["serve", "--model", str(toy()), "--dtype", "float64", *key]) == 2
    error = capsys.readouterr().err
    assert ("warning: anyone" in error) == warns and "has no tokenizer" in error
