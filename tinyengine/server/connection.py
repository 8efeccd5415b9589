"""Sockets: one to listen on, and each client's, which is dropped if the client stalls."""

import asyncio
import socket
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

# Seconds that a client gets to send a request's headers, to send its body, and to read on.
CLIENT_SECONDS = 30
SHUTDOWN_SECONDS = 3  # to read its last reply


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=2048)
    # asyncio sets TCP_NODELAY on connections only if their listener names its protocol. Without
    # that, a reply's body waits some 40 ms for the client to acknowledge the reply's headers.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


class Connection(H11Protocol):
    """uvicorn's, with deadlines. On its own, uvicorn would wait for a stalled client for ever."""

    _for_headers: asyncio.TimerHandle | None = None
    _for_reading: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._for_headers = self._drop_after(CLIENT_SECONDS)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self.cycle and not self.cycle.response_complete:  # a request is being handled
            _cancel(self._for_headers)
            self._for_headers = None
        elif self._for_headers is None:
            self._for_headers = self._drop_after(CLIENT_SECONDS)

    def pause_writing(self) -> None:
        """asyncio calls this when the client's buffers and ours are full."""
        super().pause_writing()
        self._for_reading = self._drop_after(CLIENT_SECONDS)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._for_reading)

    def shutdown(self) -> None:
        super().shutdown()
        self._drop_after(SHUTDOWN_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._for_headers)
        _cancel(self._for_reading)

    def _drop_after(self, seconds: float) -> asyncio.TimerHandle:
        return self.loop.call_later(seconds, self.transport.abort)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
