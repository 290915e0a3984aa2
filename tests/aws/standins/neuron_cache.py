"""Stands in for the compile cache of libneuronxla, as workers and the tool use it.

A graph's name chooses a fault: `bad` fails to compile, `killer` kills its compile process and
leaves the lock, `fatal` does so to the whole tool, `lost` is passed over, `noisy` compiles but is
counted as failed, and `slow` takes until the file $SHARED/go exists. `s3://BUCKET` is the folder
$SHARED/s3/BUCKET.
"""

import hashlib
import os
import time
from pathlib import Path

GRAPH = "model.hlo_module.pb"


def on_disk(url):
    return Path(url.replace("s3://", os.environ["SHARED"] + "/s3/"))


def graph_url(name):
    flags = os.environ.get("NEURON_CC_FLAGS", "").split()
    folders = [flag.partition("=")[2] for flag in flags if flag.startswith("--cache_dir=")]
    cache = folders[0] if folders else os.environ["NEURON_COMPILE_CACHE_URL"]
    flag_hash = hashlib.md5(str(flags).encode()).hexdigest()[:8]
    return f"{cache}/neuronxcc-2.0/MODULE_{name}+{flag_hash}/{GRAPH}"


def execute(name):
    """What a worker does with a graph. Gives `extracted`, `cached` or `missed`."""
    url = graph_url(name)
    graph = on_disk(url)
    if os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY") == "1":
        graph.parent.mkdir(parents=True, exist_ok=True)
        graph.touch()
        print(f"INFO ||NEURON_CC_WRAPPER||: Extracting graphs ({url}) for ahead-of-time parallel"
              " compilation. No compilation was done.")  # fmt: skip
        return "extracted"
    return "cached" if graph.with_name("model.done").exists() else "missed"


def compile_graph(url):
    """True or False for a compilation; None if it is done already, locked or passed over."""
    folder = on_disk(url).parent
    name = folder.name.removeprefix("MODULE_").partition("+")[0]
    lock, log = folder / f"{GRAPH}.lock", folder / "model.log"
    if (folder / "model.done").exists() or name == "lost":
        return None
    try:
        lock.touch(exist_ok=False)
    except FileExistsError:
        return None
    if name == "fatal":
        os._exit(137)
    if name == "killer":
        raise ChildProcessError("A process in the process pool was terminated abruptly")
    try:
        if (folder / "model.done").exists():
            return None
        if log.exists():
            print(f"ERROR Got a cached failed neff at {folder}/model.neff. Will skip compilation, "
                  "please set --retry_failed_compilation for recompilation")  # fmt: skip
            return False
        with open(os.environ["SHARED"] + "/compiled", "a") as history:
            history.write(name + "\n")
        while name == "slow" and not os.path.exists(os.environ["SHARED"] + "/go"):
            time.sleep(0.1)
        if name == "bad":
            log.write_text("[NCC_EVRF007] Instructions generated exceed the limit\n")
            return False
        (folder / "model.neff").touch()
        (folder / "model.done").touch()
        return name != "noisy"
    finally:
        lock.unlink()
