"""Train a tiny GPT with DDP. Start one process a worker, with torchrun's variables set."""

from __future__ import annotations

import argparse
import importlib.util
import io
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import checkpoints
import torch
import torch.distributed as dist
from model import CONTEXT, TinyGPT
from torch.nn.parallel import DistributedDataParallel

from data import Corpus

BATCH = 8
LEARNING_RATE = 0.01


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument(
        "--step-delay", type=float, default=0, metavar="SECONDS", help="slow down, for fault drills"
    )
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.save_every < 1 or arguments.step_delay < 0:
        parser.error("--steps and --save-every must be 1 or more, and --step-delay 0 or more")
    return arguments


def join_workers() -> torch.device:
    """Start the process group that suits this machine, and return this worker's device."""
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("nccl")
        return device
    if importlib.util.find_spec("torch_xla"):
        importlib.import_module("torch_xla.distributed.xla_backend")  # Registers the backend.
        dist.init_process_group("xla", init_method="xla://")
        return importlib.import_module("torch_xla").device()
    dist.init_process_group("gloo")
    return torch.device("cpu")


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def from_rank_zero(data: bytes, device: torch.device) -> bytes:
    size = torch.tensor([len(data)], dtype=torch.int32, device=device)
    dist.broadcast(size, 0)
    if size.item() == 0:
        return b""
    content = torch.tensor(list(data.ljust(int(size.item()))), dtype=torch.int32, device=device)
    dist.broadcast(content, 0)
    return bytes(content.tolist())


class Trainer:
    def __init__(self, device: torch.device, output: Path) -> None:
        self.device, self.output = device, output
        self.step, self.loss = 0, float("nan")
        self.corpus = Corpus(CONTEXT)
        torch.manual_seed(0)
        self.model = TinyGPT(self.corpus.vocabulary).to(device)
        self.parallel = DistributedDataParallel(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), LEARNING_RATE)
        # DDP regroups gradients after its first pass, which changes the rounding of their sums.
        # With that pass thrown away, a resumed run rounds exactly as an undisturbed one.
        self._backward()

    def train_step(self, wants_stop: bool) -> bool:
        """True on every rank, at the same step, once any rank wants to stop."""
        loss = self._backward()
        self.optimizer.step()
        totals = torch.stack([loss, loss.new_tensor(float(wants_stop))])
        dist.all_reduce(totals)
        if self.device.type == "xla":
            importlib.import_module("torch_xla").sync()  # XLA is lazy: this runs the step.
        total_loss, stop_votes = totals.tolist()
        self.step, self.loss = self.step + 1, total_loss / dist.get_world_size()
        return stop_votes > 0

    def save(self) -> None:
        if dist.get_rank() == 0:
            buffer = io.BytesIO()
            state = (self.step, self.loss, self.model.state_dict(), self.optimizer.state_dict())
            torch.save(state, buffer)
            checkpoints.save(self.output, self.step, buffer.getvalue())

    def resume(self) -> None:
        # Only rank 0 reads, as other nodes may see shared storage late and pick an older file.
        data = checkpoints.load_newest(self.output) if dist.get_rank() == 0 else b""
        if data := from_rank_zero(data, self.device):
            state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            self.step, self.loss, weights, moments = state
            self.model.load_state_dict(weights)
            self.optimizer.load_state_dict(moments)
            say(f"resumed from step {self.step}")

    def _backward(self) -> torch.Tensor:
        rows = self.corpus.batch(self.step, dist.get_rank(), dist.get_world_size(), BATCH)
        self.optimizer.zero_grad()
        loss = self.parallel(rows.to(self.device))
        loss.backward()
        return loss.detach()


def train(trainer: Trainer, arguments: argparse.Namespace) -> None:
    """Train to the last step, or until any worker gets SIGTERM."""
    terminated = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    stopping = False
    while trainer.step < arguments.steps and not stopping:
        started = time.perf_counter()
        time.sleep(arguments.step_delay)
        stopping = trainer.train_step(terminated.is_set())
        elapsed = time.perf_counter() - started
        if stopping or trainer.step % arguments.save_every == 0 or trainer.step == arguments.steps:
            trainer.save()
        say(f"step {trainer.step} loss {trainer.loss:.6f} step_time {elapsed:.4f}")


def main() -> int:
    arguments = parse_arguments()
    output = Path(os.environ.get("TRAINCTL_OUTPUT_DIR", "outputs"))
    output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # The rounding of a sum depends on how many threads share it.
    trainer = Trainer(join_workers(), output)
    helper = "Python" if trainer.corpus.helper is None else "C"
    backend, world_size = str(dist.get_backend()), dist.get_world_size()
    say(f"training on {world_size} workers with {backend}")
    say(f"using the {helper} helper")
    trainer.resume()
    train(trainer, arguments)

    finished = trainer.step >= arguments.steps
    if not finished:
        say(f"saved and stopped at step {trainer.step}")
    elif dist.get_rank() == 0:
        result = {
            "final_loss": trainer.loss,
            "steps": trainer.step,
            "world_size": world_size,
            "backend": backend,
            "helper": helper,
        }
        (output / "result.json").write_text(json.dumps(result, indent=2) + "\n")
        say(f"final loss {trainer.loss:.6f}")
    dist.barrier()  # A worker that left early could get rank 0 killed while it is still saving.
    dist.destroy_process_group()
    return 0 if finished else 128 + signal.SIGTERM


if __name__ == "__main__":
    sys.exit(main())
