"""Every rank adds its number to one sum. Nothing here knows of trainctl."""

from mpi4py import MPI

world = MPI.COMM_WORLD
print(f"rank {world.rank} of {world.size}: the sum is {world.allreduce(world.rank)}")
