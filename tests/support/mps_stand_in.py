"""A stand-in for nvidia-cuda-mps-control that follows its manual and needs no GPU.

With -d, it starts a daemon that listens on the socket `control` in the pipe directory. Otherwise it
sends its input to that daemon, or fails if there is none. The daemon exits on `quit`, and answers
any other command with its pid.
"""

import contextlib
import os
import socket
import sys

path = os.path.join(os.environ["CUDA_MPS_PIPE_DIRECTORY"], "control")
control_socket = socket.socket(socket.AF_UNIX)
daemon_running = control_socket.connect_ex(path) == 0
if sys.argv[1:] != ["-d"]:
    if not daemon_running:
        sys.exit("Cannot find MPS control daemon process")
    control_socket.sendall(sys.stdin.buffer.read())
    print(control_socket.recv(100).decode())
elif daemon_running:
    sys.exit("An instance of this daemon is already running")
else:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    control_socket.bind(path)
    control_socket.listen()
    if os.fork() == 0:
        os.setsid()
        while True:
            client, _ = control_socket.accept()
            with client, contextlib.suppress(OSError):
                if client.recv(100).strip() == b"quit":
                    os._exit(0)
                client.sendall(str(os.getpid()).encode())
