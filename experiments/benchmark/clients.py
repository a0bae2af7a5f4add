"""Streaming clients, as a script that needs the standard library alone.

It reads a line with a port and some requests, says that it is ready, and sends them all at the next
line. It prints a line when they have ended, and then one with each request's text and logprobs.
"""

import concurrent.futures
import contextlib
import http.client
import json
import threading


def stream(port: int, route: str, body: bytes, start: threading.Event) -> tuple[str, list[float]]:
    start.wait()
    pieces, logprobs = [], []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", route, body, {"Content-Type": "application/json"})
        if (response := connection.getresponse()).status != 200:
            raise RuntimeError(response.read())
        for line in response:
            if line.startswith(b"data: {"):
                [choice] = json.loads(line.removeprefix(b"data: "))["choices"]
                pieces.append(choice["text"])
                logprobs += choice["logprobs"]["token_logprobs"] if choice["logprobs"] else []
    return "".join(pieces), logprobs


def main() -> None:
    (port, bodies), start = json.loads(input()), threading.Event()
    with concurrent.futures.ThreadPoolExecutor(len(bodies)) as threads:
        route = "/v1/embeddings" if "input" in bodies[0] else "/v1/completions"
        encoded = [json.dumps(x).encode() for x in bodies]
        replies = threads.map(lambda x: stream(port, route, x, start), encoded)
        try:
            print("ready", flush=True)
            input()
        finally:
            start.set()
    print("done", flush=True)
    print(json.dumps(list(replies)))


if __name__ == "__main__":
    main()
