"""Keeps a worker's host memory close to the size of its tensors."""

import ctypes
import os
import platform

M_MMAP_THRESHOLD = -3
# glibc's own at the start. Left alone, it grows to 32 MiB.
THRESHOLD_BYTES = 128 * 2**10


def return_freed_memory() -> None:
    """Has glibc map each tensor apart, unless the user has set its threshold. It holds for the whole process.

    A sharded model gathers and frees whole layers between small shards that stay. On the heap, those holes add up to
    much of the model.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, THRESHOLD_BYTES)
