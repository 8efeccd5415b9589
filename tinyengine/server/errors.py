"""OpenAI's error objects."""

import json

from fastapi import Response

HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        # All ASCII, since a message may quote a request's lone surrogate, which UTF-8 cannot hold.
        return Response(
            json.dumps(self.body), self.status, HEADERS.get(self.status), "application/json"
        )
