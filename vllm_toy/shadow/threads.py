"""Threads that use torch beside the model."""

import threading
from collections.abc import Callable

import torch


def start_thread(name: str, work: Callable[[], None], may_use_all_cores: bool = False) -> None:
    """A second OpenMP team would stop the model's from spinning, and slow every step."""
    threads = torch.get_num_threads()
    started = threading.Event()

    def run() -> None:
        # Reading comes first, because torch resets a thread's count on its first use.
        if torch.get_num_threads() > 1 and not may_use_all_cores:
            torch.set_num_threads(1)
        started.set()
        work()

    threading.Thread(target=run, name=f"vllm_toy {name}", daemon=True).start()
    started.wait()
    torch.set_num_threads(threads)  # That thread's count became the default of new ones.
