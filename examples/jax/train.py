"""Fit a line with JAX. Each node holds its own part of one global batch."""

import os

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

coordinator = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(
    coordinator_address=coordinator,
    num_processes=int(os.environ["TRAINCTL_NNODES"]),
    process_id=int(os.environ["TRAINCTL_NODE_RANK"]),
    cluster_detection_method="deactivate",  # Or it would ask Slurm or Kubernetes.
)

random = np.random.default_rng(jax.process_index())
inputs = random.normal(size=128).astype(np.float32)
targets = 3 * inputs + random.normal(size=128).astype(np.float32) / 10
by_rows = NamedSharding(Mesh(np.array(jax.devices()), "data"), PartitionSpec("data"))
x, y = (jax.make_array_from_process_local_data(by_rows, part) for part in (inputs, targets))


@jax.jit
def step(slope, x, y):
    return slope - 0.1 * jax.grad(lambda slope: ((slope * x - y) ** 2).mean())(slope)


slope = 0.0
for _ in range(40):
    slope = float(step(slope, x, y))

ranks = multihost_utils.process_allgather(np.array([jax.process_index()]), tiled=True)
print(f"ranks {ranks.tolist()} slope {slope:.6f}")
