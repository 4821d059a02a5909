"""Starts `nextok serve` on loopback, and talks to it."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import time

import openai

NEXTOK = os.environ["NEXTOK"]
KEY = "sk-a-test-key"


class Server:
    def __init__(self, model, *flags, ulimit=None):
        self.model = model
        shell = ["sh", "-c", f'ulimit {ulimit} && exec "$0" "$@"'] if ulimit else []
        command = [*shell, NEXTOK, "serve", "--port", "0", "-m", model, *flags]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE)
        self.port = int(next(line for line in self.process.stderr if b"serving" in line).rsplit(b":", 1)[1])
        self.client = openai.OpenAI(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=KEY, max_retries=0)

    def send(self, path, body=None, headers=None, method=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {KEY}"} | (headers or {})
        connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
        return connection

    def ask(self, *arguments, **more):
        with contextlib.closing(self.send(*arguments, **more)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode(), response.headers

    def metric(self, name):
        return float(re.search(rf"^nextok_{name} (\S+)$", self.ask("/metrics")[1], re.MULTILINE)[1])

    def wait_for(self, name, value):
        deadline = time.monotonic() + 600
        while self.metric(name) != value:
            assert time.monotonic() < deadline, f"{name} never became {value}"
            time.sleep(0.01)

    def generate(self, *arguments):
        command = [NEXTOK, "generate", "--json", "-m", self.model, *arguments]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@contextlib.contextmanager
def serving(*arguments, **more):
    server = Server(*arguments, **more)
    try:
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def strictly(response):
    """The client's types come from OpenAI's specification, but it builds them unchecked."""
    type(response).model_validate(response.to_dict(), strict=True)
    return response
