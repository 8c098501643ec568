"""A private CUDA MPS daemon, which lets several workers run on one GPU at the same time.

An MPS daemon is identified by its pipe directory, and ours is new and private. We check on the
daemon and stop it only through that directory. No process is ever searched for or signalled, so
another job's daemon is safe.
"""

from __future__ import annotations

import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Collection

from ..core.errors import ConfigError, DeploymentError

log = logging.getLogger(__name__)

CONTROL = "nvidia-cuda-mps-control"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
_CONTROL_TIMEOUT_SECONDS = 10
# This script stops the daemon when its standard input closes, which happens however its owner
# exits. It forks into the background, because Ray kills an actor's direct children with the actor.
_CLEANUP_SCRIPT = f"""
exec 3<&0
(trap '' HUP INT TERM; read _ <&3; echo quit | {CONTROL}; rm -rf "${PIPE_VARIABLE}") &
"""


class MpsDaemon:
    """One node's MPS daemon. It quits on `close`, or when this process ends, even by SIGKILL."""

    def __init__(self) -> None:
        if not shutil.which(CONTROL):
            raise ConfigError(f"cluster.mps: {CONTROL} is not on PATH; it comes with the driver")
        self.folder = tempfile.mkdtemp(prefix="kvspan-mps-")
        folders = {PIPE_VARIABLE: self.folder, "CUDA_MPS_LOG_DIRECTORY": self.folder}
        self._environment = dict(os.environ) | folders
        # With this set, the daemon would renumber the GPUs that Ray gives to the ranks.
        self._environment.pop("CUDA_VISIBLE_DEVICES", None)
        self._cleanup = subprocess.Popen(
            ["sh", "-c", _CLEANUP_SCRIPT],
            env=self._environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._cleanup.wait()

    def ensure_running(self) -> str:
        """Start the daemon unless it answers already, and return its pipe directory."""
        if self._answers():
            return self.folder
        try:
            self._run_control("-d")
            self._run_control(command="get_server_list\n")
        except DeploymentError as error:
            problem = f"the MPS daemon in {self.folder} did not start: {error}"
            raise DeploymentError(problem) from None
        log.info("Started an MPS daemon in %s", self.folder)
        return self.folder

    def terminate_clients(self, pids: Collection[int]) -> None:
        """End the GPU work of these processes, after which it is safe to kill them.

        Killing a client in mid-kernel can leave the other clients of its server in an undefined
        state. A process that is no client, or no longer one, is skipped.
        """
        for server in self._list_pids("get_server_list"):
            for client in self._list_pids(f"get_client_list {server}"):
                if client in pids:
                    # The answer is a CUDA status code.
                    status = self._run_control(command=f"terminate_client {server} {client}\n")
                    if status != "0":
                        log.warning("MPS did not end the work of process %d: %s", client, status)

    def close(self) -> None:
        """Tell the daemon to quit, and wait for it. It quits once all its clients have exited."""
        assert self._cleanup.stdin and self._cleanup.stdout
        self._cleanup.stdin.close()
        self._cleanup.stdout.read()

    def _answers(self) -> bool:
        try:
            self._run_control(command="get_server_list\n")
        except DeploymentError:
            return False
        return True

    def _list_pids(self, command: str) -> list[int]:
        words = self._run_control(command=f"{command}\n").split()
        return [int(word) for word in words if word.isdigit()]

    def _run_control(self, *flags: str, command: str = "") -> str:
        """Run the control program and return its output, or raise a DeploymentError."""
        # Collect the output in a file, because a new daemon would keep a pipe open.
        with tempfile.TemporaryFile() as output:
            try:
                process = subprocess.run(
                    [CONTROL, *flags],
                    input=command.encode(),
                    env=self._environment,
                    stdout=output,
                    stderr=output,
                    timeout=_CONTROL_TIMEOUT_SECONDS,
                    start_new_session=True,
                )
            except subprocess.TimeoutExpired:
                raise DeploymentError(f"no answer within {_CONTROL_TIMEOUT_SECONDS} s") from None
            output.seek(0)
            message = output.read().decode(errors="replace").strip()
        if process.returncode != 0:
            raise DeploymentError(message or f"exit status {process.returncode}")
        return message
