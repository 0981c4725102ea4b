"""How far the process's random generators have got."""

import random

import numpy
import torch


def position(device: torch.device) -> object:
    """Equal for as long as no number is drawn. It is quick, and waits for no GPU."""
    of_numpy, of_python = numpy.random.get_state(legacy=True), random.getstate()[1]
    of_gpu = torch.cuda.default_generators[device.index].get_offset() if device.type == "cuda" else 0
    return torch.get_rng_state().numpy().tobytes(), of_numpy[1][0], of_numpy[2], of_python[0], of_python[-1], of_gpu  # type: ignore[index]
