"""A plain HTTP client, which sends just what it is given."""

import http.client
import json
from typing import NamedTuple
from urllib.parse import urlsplit

from urllib3 import encode_multipart_formdata

FORM = {"Content-Type": "multipart/form-data; boundary=cut-here"}


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def connect(url):
    return http.client.HTTPConnection("127.0.0.1", urlsplit(url).port, timeout=120)


def answer_of(connection):
    response = connection.getresponse()
    answer = Answer(response.status, response.headers, response.read())
    connection.close()
    return answer


def call(url, path, method="GET", body=None, headers=None):
    """A dict is sent as JSON, and a list as a form."""
    if isinstance(body, list):
        body, headers = encode_form(body), FORM | (headers or {})
    connection = connect(url)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
    return answer_of(connection)


def encode_form(fields):
    """Each field is (name, text) or (name, file name, bytes)."""
    named = [(name, tuple(rest) if len(rest) > 1 else rest[0]) for name, *rest in fields]
    return encode_multipart_formdata(named, "cut-here")[0]
