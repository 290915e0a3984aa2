name: nccl-tests
nodes: 2
image: registry.example/nccl-tests:latest # CUDA's compiler, NCCL, Open MPI, and on AWS the EFA plugin
code: {git: "https://github.com/NVIDIA/nccl-tests.git", ref: master}
compile:
  - name: build
    run: make -j MPI=1 MPI_HOME="$(dirname "$(dirname "$(realpath "$(command -v mpirun)")")")"
    scope: once
    inputs: [Makefile, src]
    outputs: [build/all_reduce_perf]
launcher: mpi
run: [build/all_reduce_perf, -b, 8, -e, 8G, -f, 2, -g, 1]
time_limit: 30m
backends:
  gke_a4x:
    options: {machine: a4x-highgpu-4g}
  k8s:
    options: {machine: p5.48xlarge}
