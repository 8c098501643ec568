"""Errors as HTTP replies: in Anthropic's format under /v1/messages, and in OpenAI's elsewhere."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse, Response

from ...core.errors import ContextLengthError, RequestError, Unavailable
from ..dispatch.generation import Overloaded
from ..intake.processor import MAX_REQUEST_BYTES

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "api_error",
}


class UnknownModel(RequestError):
    """The request names a model other than the one that is served."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__("model", f"this server has only {', '.join(names)}")


class BodyTooLarge(RequestError):
    def __init__(self) -> None:
        super().__init__("body", f"must be at most {MAX_REQUEST_BYTES >> 20} MiB")


@dataclass(frozen=True)
class ApiError:
    """An error as a client is told it. Unlike an exception, it keeps no request's memory alive."""

    status: int
    message: str
    param: str | None = None  # the request's field that is at fault
    code: str | None = None
    anthropic_message: str | None = None  # where Anthropic's clients look for other words

    @classmethod
    def from_exception(cls, error: RequestError | Unavailable) -> ApiError:
        message = str(error)
        match error:
            case ContextLengthError():
                size = f"{error.num_tokens} tokens" if error.num_tokens else "its tokens"
                wording = f"prompt is too long: {size} > {error.max_model_len - 1} maximum"
                return cls(400, message, error.field, "context_length_exceeded", wording)
            case UnknownModel():
                return cls(404, message, error.field, "model_not_found")
            case RequestError():
                return cls(413 if isinstance(error, BodyTooLarge) else 400, message, error.field)
            case _:
                return cls(429 if isinstance(error, Overloaded) else 503, message)

    def openai_body(self) -> dict[str, Any]:
        error = {
            "message": self.message,
            "type": "invalid_request_error" if self.status < 500 else "server_error",
            "param": self.param,
            "code": self.code or _OPENAI_CODES.get(self.status),
        }
        return {"error": error}

    def anthropic_body(self) -> dict[str, Any]:
        error = {
            "type": _ANTHROPIC_TYPES.get(self.status, "invalid_request_error"),
            "message": self.anthropic_message or self.message,
        }
        return {"type": "error", "error": error}

    def response(self, path: str) -> Response:
        """Return the reply to a request for this path."""
        body = self.anthropic_body() if path.startswith("/v1/messages") else self.openai_body()
        return JSONResponse(body, self.status, _HEADERS.get(self.status))
