"""A judge behind vLLM on the CPU, asked as cheaply as it can be: every question at once, for one token each."""

import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Reply:
    is_yes: bool
    prompt_tokens: int
    cached_tokens: int


@contextmanager
def serve(model: str, dtype: str) -> Iterator[str]:
    """The address of a new server, which has answered once."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(__file__).with_name("serve_vllm.sh"), model, "--dtype", dtype, "--host", "127.0.0.1"]
    server = subprocess.Popen(
        [*map(str, command), "--port", str(port)],
        env={"VLLM_CPU_KVCACHE_SPACE": "5", **os.environ},
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    url = f"http://127.0.0.1:{port}/v1"
    try:
        while True:
            try:
                ask(url, ["Is it ready?"])
                break
            except OSError:
                if server.poll() is not None:
                    raise
                time.sleep(1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def ask(url: str, prompts: Sequence[str]) -> list[Reply]:
    """They share prefixes with each other, and with no earlier call's."""
    settings = {"max_tokens": 1, "temperature": 0, "cache_salt": uuid.uuid4().hex}

    def one(prompt: str) -> Reply:
        body = {"messages": [{"role": "user", "content": prompt}], **settings}
        sent = urllib.request.Request(
            f"{url}/chat/completions", json.dumps(body).encode(), {"content-type": "application/json"}
        )
        with urllib.request.urlopen(sent) as response:
            reply = json.load(response)
        usage = reply["usage"]
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        return Reply(reply["choices"][0]["message"]["content"].strip() == "Yes", usage["prompt_tokens"], cached)

    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(one, prompts))
