"""Checks the recipe under "Replicas" in docs/server.md.

`serve::clients` of the integration tests starts two servers whose answers never end, and runs this
with their addresses and the second one's process id.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPResponse, IncompleteRead
from typing import Any

APIS = ["chat/completions", "completions", "responses"]
USERS = 8
PAGE = 64
PATIENCE_S = 60

Json = dict[str, Any]


def send(url: str, body: Json | None = None, key: str = "key") -> HTTPResponse:
    data = None if body is None else json.dumps({"model": "any", **body}).encode()
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(url, data, headers)
    try:
        reply: HTTPResponse = urllib.request.urlopen(request, timeout=PATIENCE_S)
    except urllib.error.HTTPError as error:
        error.add_note(f"{url}: {error.read().decode()}")
        raise
    return reply


def metric(replica: str, name: str) -> int:
    with send(f"{replica}/metrics") as reply:
        lines = reply.read().decode().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"vkgraph_{name} "))


def wait_until(holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not holds():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


@contextmanager
def router(replicas: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, metrics_port = a.getsockname()[1], b.getsockname()[1]
    flags = (
        f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --policy cache_aware"
        " --disable-circuit-breaker --health-check-interval-secs 1 --retry-max-retries 12"
        f" --prometheus-port {metrics_port} --log-level error --worker-urls {' '.join(replicas)}"
    )
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "sglang_router.launch_router", *flags.split()]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log) as process:

        def is_ready() -> bool:
            assert process.poll() is None, "the router has ended"
            with suppress(OSError), send(f"{url}/readiness") as reply:
                return bool(json.load(reply)["healthy_workers"] == len(replicas))
            return False

        try:
            wait_until(is_ready)
            yield url
        except Exception:
            log.seek(0)
            print(log.read())
            raise
        finally:
            process.kill()


def ask(url: str, api: str, texts: list[str], tokens: int, stream: bool) -> HTTPResponse:
    """`texts` are the user's and the assistant's in turn."""
    roles = ["user", "assistant"]
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    bodies: dict[str, Json] = {
        "chat/completions": {"messages": messages, "max_tokens": tokens},
        "completions": {"prompt": "".join(texts), "max_tokens": tokens},
        "responses": {"input": messages, "max_output_tokens": tokens},
    }
    # The router would give Responses a temperature of 1, at which an answer can end early.
    body = bodies[api] | {"stream": stream, "temperature": 0}
    if stream and api != "responses":
        body["stream_options"] = {"include_usage": True}
    return send(f"{url}/v1/{api}", body)


def read_usage(reply: HTTPResponse) -> Json | None:
    """The counts of tokens, unless the answer was cut short."""
    with reply, suppress(IncompleteRead, ConnectionError):
        last = [line for line in reply.read().splitlines() if b"{" in line][-1]
        event = json.loads(last.removeprefix(b"data: "))
        if usage := event.get("response", event).get("usage"):
            details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
            prompt = usage.get("prompt_tokens") or usage["input_tokens"]
            answer = usage["total_tokens"] - prompt
            return {"prompt": prompt, "cached": details["cached_tokens"], "answer": answer}
    return None


def opening(api: str, user: int) -> str:
    """A text of two pages, whose start no other conversation has."""
    return chr(ord("A") + APIS.index(api) * USERS + user) * 2 * PAGE


def converse(url: str, api: str, user: int) -> None:
    texts, earlier_prompt = [opening(api, user)], 0
    for turn in range(3):
        usage = read_usage(ask(url, api, texts, 16, stream=turn == 1))
        assert usage and usage["answer"] == 16, (api, usage)
        assert usage["cached"] >= (earlier_prompt - 1) // PAGE * PAGE, (api, user, turn, usage)
        texts += ["la", str(turn) * PAGE]
        earlier_prompt = usage["prompt"]


def check_caches(url: str, replicas: list[str], api: str) -> None:
    before = [metric(replica, "requests_total") for replica in replicas]
    with ThreadPoolExecutor(USERS) as pool:
        list(pool.map(lambda user: converse(url, api, user), range(USERS)))
    shares = [metric(replica, "requests_total") - old for replica, old in zip(replicas, before)]
    print(f"{api}: every later turn hit its cache; the replicas took {shares} requests")
    assert all(shares)


def check_other_paths(url: str) -> None:
    with send(f"{url}/v1/embeddings", {"input": "a"}) as reply:
        assert len(json.load(reply)["data"][0]["embedding"]) == 32
    with send(f"{url}/v1/models") as reply:
        assert json.load(reply)["data"]


def check_wrong_keys(url: str) -> None:
    """They are more than the router's circuit breaker would bear from both replicas."""
    for _ in range(25):
        try:
            send(f"{url}/v1/embeddings", {"input": "a"}, key="wrong")
        except urllib.error.HTTPError as error:
            assert error.code == 401, error
        else:
            raise AssertionError("a wrong key was let in")


def check_loss(url: str, replicas: list[str], second_pid: int) -> None:
    tokens = 500
    users = [(api, user) for api in APIS for user in range(USERS // 2)]

    def start(api: str, user: int) -> HTTPResponse:
        return ask(url, api, [opening(api, user)], tokens, stream=True)

    with ThreadPoolExecutor(len(users)) as pool:
        streams = list(pool.map(start, *zip(*users)))
        wait_until(lambda: sum(metric(it, "requests_running") for it in replicas) == len(users))
        in_flight = metric(replicas[1], "requests_running")
        os.kill(second_pid, signal.SIGKILL)
        # Every user asks again at once, before the router's health checks can have noticed.
        again = pool.map(lambda it: read_usage(ask(url, it[0], [opening(*it)], 16, True)), users)
        assert all(usage and usage["answer"] == 16 for usage in again)
        whole = [usage["answer"] for usage in pool.map(read_usage, streams) if usage]
    print(f"a replica was killed with {in_flight} of {len(users)} streams; {len(whole)} finished")
    assert 0 < in_flight < len(users) and whole == [tokens] * (len(users) - in_flight)


def main(first: str, second: str, second_pid: str) -> None:
    replicas = [first, second]
    with router(replicas) as url:
        for api in APIS:
            check_caches(url, replicas, api)
        check_wrong_keys(url)
        check_other_paths(url)
        check_loss(url, replicas, int(second_pid))


if __name__ == "__main__":
    main(*sys.argv[1:])
