"""The memory that one step needs."""

import tracemalloc

import torch

from subpixel.bench.steps import Step

BYTES_A_THREAD = 16_000_000


def scratch(step: Step) -> int:
    """Measure the peak that the CPU kernels allocate. They use NumPy, which reports to tracemalloc."""
    from subpixel.cpu import memory

    memory.release()
    tracemalloc.start()
    try:
        step()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def scratch_limit(inputs_and_results: int) -> int:
    return 2 * inputs_and_results + BYTES_A_THREAD * torch.get_num_threads()


def cuda_peak(step: Step, device: torch.device) -> int:
    """Return the peak of what a step allocates on a GPU, its results included."""
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    torch.cuda.synchronize(device)
    return torch.cuda.max_memory_allocated(device) - before
