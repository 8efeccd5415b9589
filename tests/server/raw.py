"""HTTP as a careless or departing client speaks it."""

import json
import time
from contextlib import closing
from http.client import HTTPConnection

PATIENCE = 60  # seconds; it is reached only if the test fails
JSON = {"Content-Type": "application/json"}
ENDLESS = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}


def send(port, path, body=None, headers=JSON):
    """The connection, with its response unread. A dict goes as JSON, and no body makes a GET."""
    connection = HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def ask(*request, **options):
    with closing(send(*request, **options)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def error_of(status, text):
    error = json.loads(text)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return status, error["message"]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
