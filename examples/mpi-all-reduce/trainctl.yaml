name: mpi-all-reduce
nodes: 2
procs_per_node: 2
launcher: mpi
run: [python3, -m, mpi4py, all_reduce.py]
