"""A trainer without torch. It runs the graphs in $GRAPHS, checkpoints, and records what it saw."""

import json
import os
import resource
import sys
import time

import neuron_cache

env = os.environ
phase = "extract" if "NEURON_EXTRACT_GRAPHS_ONLY" in env else "train"
names = env.get(f"GRAPHS_{env['TRAINCTL_NODE_RANK']}", env.get("GRAPHS", "step"))
checkpoint = f"{env['TRAINCTL_OUTPUT_DIR']}/checkpoint-{env['RANK']}"
record = {
    "phase": phase,
    "argv": sys.argv[1:],
    "env": dict(env),
    "graphs": [neuron_cache.execute(name) for name in names.split()],
    "resumed": os.path.exists(checkpoint),
    "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
}
with open(checkpoint, "w") as file:
    file.write(phase)
name = f"{env['SHARED']}/record-{time.time_ns()}-{env['RANK']}"
with open(name, "w") as file:
    json.dump(record, file)
os.rename(name, name + ".json")
sys.exit(int(env.get(f"EXIT_{phase.upper()}_{env['TRAINCTL_ATTEMPT']}", 0)))
