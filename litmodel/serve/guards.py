"""What is checked before any work is done: the key, the size of the body and the length of the queue."""

import asyncio
import hmac
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from litmodel.serve.errors import ApiError
from litmodel.serve.limits import Limits


def check_key(request: Request, api_key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), api_key.encode()):
        raise ApiError(401, "Send the server's API key as `Authorization: Bearer KEY`.", code="invalid_api_key")


async def read_json(request: Request, max_bytes: int) -> dict[str, Any]:
    # Any web page may make a browser post other types to a local server, but not this one.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the body with `Content-Type: application/json`.")
    too_large = ApiError(413, f"The body is over the limit of {max_bytes} bytes (--max_body_bytes).")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():  # a chunked body does not say its length
            data += chunk
            if len(data) > max_bytes:
                raise too_large
        body = await asyncio.to_thread(json.loads, data)
    except ClientDisconnect as error:
        raise ApiError(400, "The body was cut short.") from error
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    return body


class Queue:
    """Counts the sequences of the requests that are being answered. Only the event loop uses it, so it has no lock."""

    def __init__(self, limits: Limits) -> None:
        self.length, self.limits = 0, limits

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        limits = self.limits
        for flag, limit in (("--max_n", limits.max_n), ("--max_queue", limits.max_queue)):
            if count > limit:  # not a 429, since trying again would never help
                asked = f"The prompts times n times num_beams come to {count} sequences"
                raise ApiError(400, f"{asked}, but the limit is {limit} ({flag}).", param="n")
        if self.length + count > limits.max_queue:
            full = f"The queue holds {self.length} of at most {limits.max_queue} sequences (--max_queue)"
            raise ApiError(429, f"{full}. Try again soon.", code="rate_limit_exceeded")
        self.length += count
        try:
            yield
        finally:
            self.length -= count
