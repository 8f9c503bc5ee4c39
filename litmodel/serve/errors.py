"""Every failure, in OpenAI's error shape."""

import json
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from litmodel.errors import LitModelError


class ApiError(LitModelError):
    """An error with its HTTP status, and the parameter that is at fault if there is one."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


async def respond_to_error(request: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):  # the router's: no such path, or not with this method
        headers.update(error.headers or {})
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif not isinstance(error, LitModelError):
        error = ApiError(500, "The server failed. Its log says why.")
    elif not isinstance(error, ApiError):
        error = ApiError(400, str(error))
    headers |= {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status, {})
    # Escaped to ASCII, since a message may quote a client's text that UTF-8 cannot encode.
    return Response(json.dumps(error.body), error.status, headers, "application/json")
