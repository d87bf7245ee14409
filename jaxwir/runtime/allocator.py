"""glibc's allocator. XLA frees its scratch memory after each call, and getting it again can take most of the next."""

import ctypes
import os
import platform
import sys

_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_SIZES = {-1: 2**28, -2: 2**26, -3: 2**25}  # M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD


def _is_ours_to_tune() -> bool:
    is_set = any(name.startswith("MALLOC_") for name in os.environ)
    return platform.libc_ver()[0] == "glibc" and not is_set and os.getenv("GLIBC_TUNABLES", _HUGE_PAGES) == _HUGE_PAGES


def keep_freed_blocks() -> None:
    """Those of up to 32 MiB."""
    for option, size in _SIZES.items() if _is_ours_to_tune() else ():
        ctypes.CDLL(None).mallopt(option, size)


def restart_with_huge_pages() -> None:
    """Start this program again, so that larger blocks come in pages of 2 MiB. glibc reads that setting only then."""
    if "GLIBC_TUNABLES" not in os.environ and _is_ours_to_tune():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": _HUGE_PAGES})
