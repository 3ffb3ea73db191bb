"""Finds the devices to train on."""

import os

import torch

from .job import Machine


def find_machine() -> Machine:
    if os.environ.get("DS_ACCELERATOR") == "cpu" or not torch.cuda.is_available():
        return Machine(cards=0)
    return Machine(
        torch.cuda.device_count(), torch.cuda.get_device_name(0), torch.cuda.get_device_capability(0) >= (8,)
    )
