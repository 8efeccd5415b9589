"""Open the port, load the model, and serve it until Ctrl-C or SIGTERM."""

import argparse
import ipaddress
import os
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from tinyengine.cli.terminal import show
from tinyengine.config import check_number
from tinyengine.llm import LLM

KEY_VARIABLE = "TINYENGINE_API_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8000, metavar="N", help="0 picks a free one (default: 8000)")
    add("--api-key", metavar="KEY", help=f"clients must send it (default: ${KEY_VARIABLE})")
    add(
        "--served-model-name", metavar="NAME", help="the model's name in the API (default: --model)"
    )


def run(args: argparse.Namespace, engine_options: dict[str, Any]) -> int:
    try:
        from tinyengine.server.app import Server
    except ModuleNotFoundError as error:
        remedy = "run `make serve`, or `pip install '.[serve]'` in a clone"
        raise ImportError(f"the server needs {error.name}: {remedy}") from error
    key = os.environ.get(KEY_VARIABLE) if args.api_key is None else args.api_key
    if key is not None and not (key and key == key.strip() and key.isascii() and key.isprintable()):
        raise ValueError(
            "the API key must be printable ASCII, not empty, with no space at its ends"
        )

    with _listen(args.host, args.port) as listener:
        address, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(address).is_loopback
        if not is_local and key is None:
            warning = f"anyone who can reach {address} can use the model; set --api-key"
            show(f"tinyengine: warning: {warning}", file=sys.stderr)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that both end it alike
        with suppress(KeyboardInterrupt), LLM(args.model, **engine_options) as llm:
            if llm.tokenizer is None:
                raise ValueError("this model has no tokenizer, and the API deals in text")
            name = args.served_model_name or args.model
            host = f"[{address}]" if ":" in address else address
            show(f"Serving {name} at http://{host}:{port}/v1")
            Server(llm, name, key, is_local).run([listener])
    return 0


def _listen(host: str, port: int) -> socket.socket:
    """First of all, so that a port in use shows at once and not after minutes of loading."""
    check_number("--port", port, int, 0, 65535)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise OSError(f"cannot listen on {host}:{port}: {cause}; see --host and --port") from error
