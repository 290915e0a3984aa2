"""A student: its ranks fit one slope together, to values that they get from the server."""

import argparse
from http.client import HTTPConnection

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--server", required=True)
server = HTTPConnection(parser.parse_args().server)

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
slope = torch.zeros(())
for step in range(1, 41):
    x = torch.rand(()) + 0.5
    server.request("GET", f"/{x.item()}")
    error = slope * x - float(server.getresponse().read())
    gradient = error * x / dist.get_world_size()
    dist.all_reduce(gradient)
    slope -= 0.3 * gradient
    if dist.get_rank() == 0 and step % 10 == 0:
        print(f"step {step} loss {error.item() ** 2:.6f}")
print(f"rank {dist.get_rank()} of {dist.get_world_size()}: slope {slope.item():.3f}")
dist.destroy_process_group()
