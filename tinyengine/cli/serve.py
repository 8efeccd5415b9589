"""Open the port, load the model, and serve it until Ctrl-C or SIGTERM."""

import argparse
import ipaddress
import os
import secrets
import signal
import socket
from contextlib import suppress
from typing import Any

from tinyengine.cli.terminal import show
from tinyengine.config import check_number
from tinyengine.llm import LLM

KEY_VARIABLE = "TINYENGINE_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("positional_model", nargs="?", metavar="MODEL", help="the same as --model")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, metavar="N", help="0 picks a free one (default: 8000)")
    add_key = parser.add_mutually_exclusive_group().add_argument
    add_key(
        "--api-key",
        metavar="KEY",
        help=f"clients must send it (default: ${KEY_VARIABLE}; beyond loopback, a new one)",
    )
    add_key("--no-api-key", action="store_true", help="serve anyone who can reach the address")
    add(
        "--served-model-name", metavar="NAME", help="the model's name in the API (default: --model)"
    )


def run(args: argparse.Namespace, engine_options: dict[str, Any]) -> int:
    try:
        from tinyengine.server.app import Server
    except ModuleNotFoundError as error:
        remedy = "run `make serve`, or `pip install '.[serve]'` in a clone"
        raise ImportError(f"the server needs {error.name}: {remedy}") from error
    key = args.api_key
    if key is None and not args.no_api_key:
        key = os.environ.get(KEY_VARIABLE)
    if key is not None and not (key and key == key.strip() and key.isascii() and key.isprintable()):
        raise ValueError(
            "the API key must be printable ASCII, not empty, with no space at its ends"
        )

    with _listen(args.host, args.port) as listener:
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        is_key_new = key is None and not is_local and not args.no_api_key
        if is_key_new:
            key = f"sk-{secrets.token_hex(24)}"
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that both end it alike
        with suppress(KeyboardInterrupt), LLM(args.model, **engine_options) as llm:
            if llm.tokenizer is None:
                raise ValueError("this model has no tokenizer, and the API deals in text")
            name = args.served_model_name or args.model
            host = f"[{address}]" if ":" in address else address
            show(f"Serving {name} at http://{host}:{port}/v1")
            if is_key_new:
                show(f"API key: {key}")
                show(f"It is new at each start. To keep one, set {KEY_VARIABLE}.")
            Server(llm, name, key, is_local).run([listener])
    return 0


def _listen(host: str, port: int) -> socket.socket:
    """First of all, so that a port in use shows at once and not after minutes of loading."""
    from tinyengine.server.connection import listen

    check_number("--port", port, int, 0, 65535)
    try:
        return listen(host, port)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise OSError(f"cannot listen on {host}:{port}: {cause}; see --host and --port") from error
