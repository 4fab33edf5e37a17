"""What this CPU offers, and the process settings that make Paddle fast on it."""

import ctypes
import math
import mmap
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from paddle_post.common.threads import in_daemon_thread

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_MKL_CPU_TYPES = {"avx2": "5", "avx512": "7"}
_PAGES_AT_ONCE = 1 << 14
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@cache
def cpu_facts() -> dict[str, str]:
    """Return the fields of the first processor in /proc/cpuinfo, or nothing if that file does not exist."""
    try:
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return {}
    return {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.splitlines())}


def instruction_set() -> str:
    flags = set(cpu_facts().get("flags", "").split())
    if flags >= {"avx512f", "avx512dq", "avx512vl", "avx512bw", "avx512cd"}:
        return "avx512"
    return "avx2" if flags >= {"avx2", "fma"} else "baseline"


@cache
def has_bfloat16() -> bool:
    return instruction_set() == "avx512" and "avx512_bf16" in cpu_facts().get("flags", "").split()


@cache
def thread_count() -> int:
    """Return the user's OMP_NUM_THREADS, or else this rank's share of the cores that the process may use."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    if chosen.isdigit() and int(chosen) > 0 and (chosen != "1" or not _one_is_from_paddle()):
        return int(chosen)
    return max(_usable_cores() // int(os.environ.get("PADDLE_LOCAL_SIZE", "1")), 1)


def memory_per_rank() -> float:
    """Return this rank's share of the memory, in bytes, that the job may use on its node."""
    return min(node_bytes(), container_bytes()) / int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))


def node_bytes() -> int:
    """Return the node's physical memory as Paddle counts it, ignoring any container limit."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def container_bytes() -> float:
    try:
        return int(_CONTAINER_LIMIT.read_text())
    except (OSError, ValueError):  # it says "max" where there is no limit
        return math.inf


def _one_is_from_paddle() -> bool:
    """Importing Paddle sets OMP_NUM_THREADS to 1 where it was unset, and its launcher passes that on to the ranks."""
    launched = "PADDLE_TRAINER_ID" in os.environ
    if not launched and "paddle" not in sys.modules:
        return False
    try:
        at_start = Path(f"/proc/{os.getppid() if launched else 'self'}/environ").read_bytes()
    except OSError:
        return True
    return b"OMP_NUM_THREADS=1" not in at_start.split(b"\0")


def _usable_cores() -> int:
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    try:  # two hardware threads share one core's arithmetic units
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({Path(topology.format(cpu)).read_text() for cpu in cpus})
    except OSError:
        cores = len(cpus)
    try:  # a container may see many more cores than its quota
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


def choose_matmul_path() -> None:
    """Paddle's MKL takes a slow path on AMD unless told which instructions to use. Call before Paddle is imported."""
    if cpu_facts().get("vendor_id") == "AuthenticAMD" and instruction_set() in _MKL_CPU_TYPES:
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", _MKL_CPU_TYPES[instruction_set()])


def keep_freed_memory() -> None:
    """Make malloc reuse freed memory. Fresh pages for each output cost more than an elementwise op itself."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "mallopt"):
        return
    if "MALLOC_MMAP_MAX_" not in os.environ:
        libc.mallopt(_M_MMAP_MAX, 0)
    if "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """Hand back to the system what `keep_freed_memory` has kept."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))
        use_huge_pages.cache_clear()  # the marked end of the heap has gone too, so the next job marks it again


@cache
def use_huge_pages() -> None:
    """Mark the heap's next addresses for 2 MiB pages, which take 512 times fewer faults and lookups.

    Call after `keep_freed_memory`. Half the machine's memory is allocated, marked and freed untouched, so it stays the
    heap's free end and costs nothing until it is used.
    """
    if not _heap_is_ours():
        return
    import resource

    try:  # otherwise huge pages are automatic or forbidden, or unused address space counts against a limit
        if "[madvise]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            return
        if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
            return
    except OSError:
        return
    if any(
        resource.getrlimit(kind)[0] != resource.RLIM_INFINITY for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    ):
        return
    with _marked_block(node_bytes() // 2):
        pass


def _heap_is_ours() -> bool:
    """Whether `keep_freed_memory` can have its way."""
    is_tuned = {"MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"} & os.environ.keys()
    return sys.platform == "linux" and not is_tuned and hasattr(ctypes.CDLL(None), "mallopt")


@contextmanager
def _marked_block(size: int) -> Iterator[int | None]:
    """The address of a block of the heap that is marked for huge pages, or None if there is no room."""
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    try:
        yield start
    finally:
        libc.free(ctypes.c_void_p(start))


@contextmanager
def touching_pages(size: int) -> Iterator[None]:
    """Have an idle core take the page faults for up to `size` bytes of the heap, which are free again afterwards.

    The first write to a page takes ten to fifty times as long as a later one, most of all in a virtual machine.
    """
    if thread_count() < 2 or not _heap_is_ours():
        yield
        return

    def touch(start: int) -> None:
        pages = np.ctypeslib.as_array((ctypes.c_byte * size).from_address(start))[:: mmap.PAGESIZE]
        for first in range(0, len(pages), _PAGES_AT_ONCE):
            if not ended.is_set():
                pages[first : first + _PAGES_AT_ONCE] = 0  # NumPy lets go of Python's lock

    keep_freed_memory()
    with _marked_block(size) as start:
        ended = threading.Event()
        touching = in_daemon_thread(lambda: touch(start) if start else None)
        try:
            yield
        finally:
            ended.set()
            touching.result()


def describe() -> str:
    facts = cpu_facts()
    name = f"{facts.get('model name', 'an unnamed CPU')} (family {facts.get('cpu family', 'unknown')})"
    return f"{thread_count()} cores of {name} with {instruction_set()}"
