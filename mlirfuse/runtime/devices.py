"""Finds the device for a tensor's place."""

import functools

import torch

from mlirfuse.runtime.cpu_device import CpuDevice
from mlirfuse.runtime.cuda_device import CudaDevice
from mlirfuse.runtime.device import Device


@functools.cache
def device_for(place: torch.device) -> Device:
    return CpuDevice() if place.type == "cpu" else CudaDevice(place.index or 0)
