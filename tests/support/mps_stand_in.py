"""Stands in for nvidia-cuda-mps-control, as its manual describes it, where there is no GPU.

With -d it leaves a daemon on the socket `control` in the pipe directory. Otherwise it passes its
input to that daemon, or fails if there is none. `get_server_list` answers with the daemon's pid.
"""

import contextlib
import os
import socket
import sys

path = os.path.join(os.environ["CUDA_MPS_PIPE_DIRECTORY"], "control")
end = socket.socket(socket.AF_UNIX)
answers = end.connect_ex(path) == 0
if sys.argv[1:] != ["-d"]:
    if not answers:
        sys.exit("Cannot find MPS control daemon process")
    end.sendall(sys.stdin.buffer.read())
    print(end.recv(100).decode())
elif answers:
    sys.exit("An instance of this daemon is already running")
else:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    end.bind(path)
    end.listen()
    if not os.fork():
        os.setsid()
        while True:
            with end.accept()[0] as client, contextlib.suppress(OSError):
                if client.recv(100).strip() == b"quit":
                    os._exit(0)
                client.sendall(str(os.getpid()).encode())
