"""Runs `gllm-ext serve` on a free port of loopback, as a user would."""

import contextlib
import json
import re
import signal
import subprocess
import sys
import time
import urllib.request
from typing import NamedTuple

import openai


class Server(NamedTuple):
    process: subprocess.Popen
    port: int
    banner: str

    def client(self):
        http = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120, http_client=http)

    def health(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self.port}/health", timeout=120) as reply:
            return json.load(reply)

    def idle_health(self):
        """A cancelled request ends at the model's next step, so this waits for that."""
        deadline = time.monotonic() + 60
        while set(self.health().values()) != {"ok", 0} and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.health()


@contextlib.contextmanager
def serving(source, *options):
    command = [sys.executable, "-m", "gllm_ext", "serve", str(source), "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            while (line := process.stderr.readline()) and not line.startswith("Serving"):
                lines.append(line)
            assert line, "".join(lines)
            server = Server(process, int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)[1]), line)
            server.health()
            yield server
            process.send_signal(signal.SIGINT)
            log = process.communicate(timeout=60)[1]
            assert (process.returncode, log.strip()) == (130, ""), log
        finally:
            process.kill()
