"""NVIDIA devices, through NVML."""

import ctypes
import importlib
import logging
import os
from typing import Any

log = logging.getLogger(__name__)


def find_gpus() -> tuple[str, ...]:
    """UUIDs, because CUDA and NVML may number the same devices differently.

    The daemon's own CUDA_VISIBLE_DEVICES narrows them, with numbers as nvidia-smi shows them.
    """
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return ()
    nvml: Any = importlib.import_module("pynvml")
    try:
        nvml.nvmlInit()
        try:
            cards = [_card(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
        finally:
            nvml.nvmlShutdown()
    except nvml.NVMLError as error:
        log.warning("offering no GPUs, as the NVIDIA driver says: %s; check with nvidia-smi", error)
        return ()
    return visible(cards, os.environ.get("CUDA_VISIBLE_DEVICES"))


def visible(cards: list[list[str]], setting: str | None) -> tuple[str, ...]:
    """`cards` has the devices of each card. As in CUDA, an entry that names nothing ends the list."""
    devices = [device for card in cards for device in card]
    if setting is None:
        return tuple(devices)
    chosen: list[str] = []
    for entry in map(str.strip, setting.split(",")):
        by_number = [card for number, card in enumerate(cards) if str(number) == entry]
        by_uuid = [[device] for device in devices if entry and device.startswith(entry)]
        if len(matches := by_number or by_uuid) != 1:
            break
        chosen += matches[0]
    return tuple(dict.fromkeys(chosen))


def _card(nvml: Any, index: int) -> list[str]:
    """The card itself, or its instances if it is partitioned (MIG)."""
    try:
        card = nvml.nvmlDeviceGetHandleByIndex(index)
        if not _partitioned(nvml, card):
            return [nvml.nvmlDeviceGetUUID(card)]
        instances: list[str] = []
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            try:
                instances.append(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)))
            except nvml.NVMLError_NotFound:
                continue
    except nvml.NVMLError as error:
        log.warning("not offering GPU %d, as the NVIDIA driver says: %s; check with nvidia-smi", index, error)
        return []
    return instances


def _partitioned(nvml: Any, card: object) -> bool:
    try:
        return nvml.nvmlDeviceGetMigMode(card)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    except (nvml.NVMLError_NotSupported, nvml.NVMLError_FunctionNotFound):
        return False
