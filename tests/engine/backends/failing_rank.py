"""A rank whose cuda backend fails to start if it is rank 1, and otherwise waits for that one in a collective."""

import os

import torch

from engine.backends import select
from engine.backends.tensor_parallel import rank


def start_cuda(*arguments):
    if os.environ["RANK"] == "1":
        raise RuntimeError("ptxas failed")
    torch.distributed.all_reduce(torch.ones(1))


def main(connection):
    select._start_cuda = start_cuda
    rank.main(connection)
