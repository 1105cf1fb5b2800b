"""Lets a replica reuse the memory of one request for the next."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_LARGEST_KEPT, _MOST_KEPT = 32 * 2**20, 128 * 2**20


def keep_freed_memory() -> None:
    """glibc hands a batch's tensors back to the system, and faulting them in again slows a small model."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, _MOST_KEPT)
