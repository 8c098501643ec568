"""A CUDA MPS daemon of our own, through which several workers run on one GPU at the same time.

A daemon is known by its pipe directory, and ours is new and private. It is asked whether it lives,
and told to quit, through that directory alone: no process is looked for, and none is signalled.
"""

from __future__ import annotations

import logging
import os
import shutil
import subprocess
import tempfile

from ..core.errors import ConfigError, DeploymentError

log = logging.getLogger(__name__)

CONTROL = "nvidia-cuda-mps-control"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
_ANSWER_SECONDS = 10
# Waits for its input to end, which it does however its owner ends. It is forked once more, since
# Ray kills an actor's own children along with it.
_UNDERTAKER = f"""
exec 3<&0
(trap '' HUP INT TERM; read _ <&3; echo quit | {CONTROL}; rm -rf "${PIPE_VARIABLE}") &
"""


class MpsDaemon:
    """One node's. It quits at `close`, or when this process ends, even by SIGKILL."""

    def __init__(self) -> None:
        if not shutil.which(CONTROL):
            raise ConfigError(f"cluster.mps: {CONTROL} is not on PATH; it comes with the driver")
        self.folder = tempfile.mkdtemp(prefix="kvspan-mps-")
        folders = {PIPE_VARIABLE: self.folder, "CUDA_MPS_LOG_DIRECTORY": self.folder}
        self._environment = dict(os.environ) | folders
        # With this set, the daemon would renumber the GPUs that Ray gives to the ranks.
        self._environment.pop("CUDA_VISIBLE_DEVICES", None)
        self._undertaker = subprocess.Popen(
            ["sh", "-c", _UNDERTAKER],
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._undertaker.wait()

    def ensure(self) -> str:
        """Start it unless it answers. Returns the pipe directory, for the ranks."""
        if self._control("get_server_list\n") is not None:
            problem = self._control("", "-d") or self._control("get_server_list\n")
            if problem:
                raise DeploymentError(f"the MPS daemon in {self.folder} did not start: {problem}")
            log.info("Started an MPS daemon in %s", self.folder)
        return self.folder

    def close(self) -> None:
        """Returns when the daemon has gone, which it does once its clients have."""
        assert self._undertaker.stdin and self._undertaker.stdout
        self._undertaker.stdin.close()
        self._undertaker.stdout.read()

    def _control(self, command: str, *flags: str) -> str | None:
        """What went wrong, if anything."""
        with tempfile.TemporaryFile() as output:  # a daemon would hold a pipe open
            try:
                status = subprocess.run(
                    [CONTROL, *flags],
                    input=command.encode(),
                    env=self._environment,
                    stdout=output,
                    stderr=output,
                    timeout=_ANSWER_SECONDS,
                    start_new_session=True,
                ).returncode
            except subprocess.TimeoutExpired:
                return f"no answer within {_ANSWER_SECONDS} s"
            output.seek(0)
            said = output.read().decode(errors="replace").strip()
            return (said or f"exit status {status}") if status else None
