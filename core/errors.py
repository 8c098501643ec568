"""Errors that reach the user. Each message names the cause."""


class ConfigError(ValueError):
    """The settings or the model cannot be served."""


class RequestError(ValueError):
    """One field of a request is wrong."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field


class Unavailable(RuntimeError):
    """A request cannot be answered, for a reason that is not the client's fault."""


class DeploymentError(RuntimeError):
    """A process failed, and the deployment cannot go on without it."""
