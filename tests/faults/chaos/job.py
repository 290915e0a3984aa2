"""The job's steps and workers. Each writes what it does in the journal, and waits while held."""

import os
import signal
import sys
import time

phase, shared = sys.argv[1], os.environ["SHARED"]
attempt = os.environ["TRAINCTL_ATTEMPT"]
node = os.environ["TRAINCTL_ARTIFACTS_DIR"].rpartition("/node")[2]
who = os.environ["RANK"] if phase == "train" else node
journal = os.open(f"{shared}/journal", os.O_WRONLY | os.O_APPEND)


def write(what):
    os.write(journal, f"{phase} {what} {attempt} {who}\n".encode())


def wait_while(*holds):
    while any(os.path.exists(f"{shared}/hold-{name}") for name in holds):
        write("runs")
        time.sleep(0.1)


def save(*_):
    """Exit 0, as a trainer does that has saved: the ending most easily taken for a success."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    write("saves")
    wait_while("stop")
    os._exit(0)


def spoil(*_):
    os.write(2, b"CUDA error: uncorrectable ECC error encountered\n")
    os._exit(8)


if phase == "train":
    os.write(journal, f"world is {attempt} {os.environ['WORLD_SIZE']}\n".encode())
    signal.signal(signal.SIGUSR1, spoil)
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGUSR2, lambda *_: os._exit(7))
write("starts")
print("the secret is", os.environ["CHAOS_SECRET"], flush=True)
wait_while(phase, f"{phase}-{attempt}", f"{phase}-for-ever")
write("finishes")
os._exit(0)
