"""A stand-in for nvidia-cuda-mps-control that follows its manual and needs no GPU.

With -d, it starts a daemon that listens on the socket `control` in the pipe directory. Otherwise it
sends its input to that daemon, or fails if there is none. The daemon is also its one server.
Its clients are the pids in the file `clients`, and `terminate_client` removes one from there.
"""

import contextlib
import os
import socket
import sys
from pathlib import Path

folder = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
path = str(folder / "control")


def answer(command):
    server = str(os.getpid())
    file = folder / "clients"
    clients = file.read_text().split() if file.exists() else []
    match command.split():
        case ["quit"]:
            os._exit(0)
        case ["get_server_list"]:
            return server
        case ["get_client_list", pid] if pid == server:
            return "\n".join(clients)
        case ["terminate_client", pid, client] if pid == server and client in clients:
            clients.remove(client)
            file.write_text(" ".join(clients))
            return "0"
    return "Invalid command"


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
                client.sendall(answer(client.recv(100).decode()).encode())
