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
            halves = [
                send(port, "/v1/completions", "{", headers | {"Content-Length": "9"})
                for _ in range(3)
            ]
            queued = re.compile(r"waiting_requests [12]\d\d")
            wait_until(lambda: queued.search(ask(port, "/metrics", headers=headers)[1]))
            it.send_signal(how)
            response = plain.getresponse()
            assert error_of(response.status, response.read()) == (
                503,
                "the server is shutting down",
            )
            assert [half.getresponse().status for half in halves] == [503] * 3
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
    [
        (["--api-key", ""], "not empty"),
        (["--apikey=sesame"], "--api-key"),
        (["--port=-1"], "port"),
        (["--api-key=sesame", "--no-api-key"], "not allowed with"),
        (["a", "--model", "b"], "two models"),
    ],
)
def test_a_bad_flag_is_named_and_a_key_is_not_repeated(capsys, flags, cause):
    assert main(["serve", *flags]) == 2
    error = capsys.readouterr().err
    assert cause in error and "sesame" not in error


@pytest.fixture
def served(text_model, capsys, monkeypatch):
    """served(address, *flags) is the server that would have run there, and what was printed."""

    def start(address, *flags):
        class Unbound(socket.socket):
            def getsockname(self):
                return address, 8000

        servers = []
        monkeypatch.setattr(serve, "_listen", lambda host, port: Unbound())
        monkeypatch.setattr(signal, "signal", lambda *args: None)
        monkeypatch.setattr("uvicorn.Server.run", lambda server, _: servers.append(server))
        assert main(["serve", str(text_model), "--dtype", "float64", *flags]) == 0
        return servers[0], capsys.readouterr().out

    monkeypatch.delenv(serve.KEY_VARIABLE, raising=False)
    return start


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1"])
def test_beyond_loopback_it_makes_a_key_and_prints_it(served, address):
    (first, shown), (second, _) = served(address), served(address)
    assert len(first.guard.key) > 32 and first.guard.key != second.guard.key
    assert f"API key: {first.guard.key}\n" in shown


@pytest.mark.parametrize(
    ("address", "flags", "key"),
    [
        ("127.0.0.1", [], None),
        ("0.0.0.0", ["--no-api-key"], None),
        ("0.0.0.0", ["--api-key", "sesame"], "sesame"),
    ],
)
def test_otherwise_it_makes_none_and_prints_none(served, address, flags, key):
    server, shown = served(address, *flags)
    assert server.guard.key == key and len(shown.splitlines()) == 1
