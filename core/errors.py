"""Errors that reach the user. Each message names the cause."""


class ConfigError(ValueError):
    """The settings or the model cannot be served."""


class RequestError(ValueError):
    """One field of a request is wrong."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field

    def rename_field(self, field: str) -> None:
        """Name the field as the client's API does."""
        self.args = (field + str(self).removeprefix(self.field),)
        self.field = field


class ContextLengthError(RequestError):
    """A prompt leaves no room for an answer. Agents shorten their history on this wording."""

    def __init__(self, field: str, max_model_len: int, num_tokens: int | None = None) -> None:
        """`num_tokens` is None for a prompt that is too long to be worth tokenising."""
        size = f"has {num_tokens} tokens" if num_tokens else "is far longer"
        super().__init__(
            field,
            f"This model's maximum context length is {max_model_len} tokens. "
            f"The prompt {size}, which leaves no room for an answer",
        )
        self.max_model_len = max_model_len
        self.num_tokens = num_tokens


class Unavailable(RuntimeError):
    """A request cannot be answered, for a reason that is not the client's fault."""


class DeploymentError(RuntimeError):
    """A process failed, and the deployment cannot go on without it."""
