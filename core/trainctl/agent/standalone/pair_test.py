"""One node's half of a test of the fabric between two.

With PyTorch, a process for each worker takes part in an all-reduce, over NCCL if there are GPUs.
Without it, the two nodes exchange some megabytes over TCP.
"""

import importlib.util
import os
import socket
import sys
import time

SIDE, PORT = int(os.environ["TRAINCTL_PAIR_SIDE"]), int(os.environ["TRAINCTL_PAIR_PORT"])
ADDRESS = os.environ["TRAINCTL_PAIR_ADDR"]
SECONDS = 30
SIZE = 8 << 20


def all_reduce(local_rank: int, each: int) -> None:
    import datetime

    torch = importlib.import_module("torch")
    os.environ.update(MASTER_ADDR=ADDRESS, MASTER_PORT=str(PORT))
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    torch.distributed.init_process_group(
        "nccl" if on_gpu else "gloo",
        rank=SIDE * each + local_rank,
        world_size=2 * each,
        timeout=datetime.timedelta(seconds=SECONDS),
    )
    ones = torch.ones(SIZE // 4, device="cuda" if on_gpu else "cpu")
    torch.distributed.all_reduce(ones)
    if not bool((ones == 2 * each).all()):
        sys.exit("the all-reduce gave a wrong sum")
    torch.distributed.destroy_process_group()


def exchange() -> None:
    if SIDE == 0:
        family = socket.AF_INET6 if ":" in ADDRESS else socket.AF_INET
        with socket.create_server((ADDRESS, PORT), family=family) as server:
            server.settimeout(SECONDS)
            peer = server.accept()[0]
    else:
        peer = connect()
    peer.settimeout(SECONDS)
    for sender in (0, 1):
        if sender == SIDE:
            peer.sendall(bytes(SIZE))
        elif peer.makefile("rb").read(SIZE) != bytes(SIZE):
            sys.exit("the data did not arrive whole")


def connect() -> socket.socket:
    deadline = time.monotonic() + SECONDS
    while True:
        try:
            return socket.create_connection((ADDRESS, PORT), SECONDS)
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def main() -> None:
    if not importlib.util.find_spec("torch"):
        exchange()
        return
    each = int(os.environ["TRAINCTL_PROCS_PER_NODE"])
    for local_rank in range(each):
        if not os.fork():
            all_reduce(local_rank, each)
            return
    if any(os.wait()[1] for _ in range(each)):
        sys.exit(1)


if __name__ == "__main__":
    main()
