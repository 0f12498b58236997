"""Choosing the device and the precision, and setting the process up to run fast on them."""

import ctypes
import os
import platform
import re
from functools import cache

import numpy as np
import torch
from joblib import cpu_count
from torch import Tensor

from domaingen.errors import UserError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h
OTHER_BUILD = (
    "install a build that fits from https://pytorch.org/get-started/locally/. For an older card or driver that is\n"
    "  pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126\n"
    "To do without the GPU, give --device cpu."
)


def usable_devices() -> list[str]:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return ["cpu", *(f"cuda:{i}" for i in range(gpus)), *(["mps"] if torch.backends.mps.is_available() else [])]


@cache
def usable_cores() -> int:
    """Physical cores, within any container quota and OMP_NUM_THREADS."""
    return min(cpu_count(), torch.get_num_threads())


def pick_device(name: str) -> torch.device:
    usable = usable_devices()
    chosen = usable[min(1, len(usable) - 1)] if name == "auto" else re.sub("^cuda$", "cuda:0", name)
    if name.startswith(("auto", "cuda")) and torch.cuda.device_count() and not torch.cuda.is_available():
        raise UserError(
            f"the NVIDIA driver is too old for PyTorch's CUDA {torch.version.cuda}. Update it, or {OTHER_BUILD}"
        )
    if chosen not in usable:
        raise UserError(f"--device {name} is not available here. Choose from: auto, {', '.join(usable)}")
    if chosen.startswith("cuda"):
        require_kernels(torch.cuda.get_device_capability(chosen), torch.cuda.get_arch_list())
    return torch.device(chosen)


def require_kernels(capability: tuple[int, int], built_for: list[str]) -> None:
    """sm_86 runs on later cards of its own generation, and compute_86 on all later ones."""
    card = 10 * capability[0] + capability[1]
    builds = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built_for))]
    if builds and not any(n <= card and (kind == "compute" or n // 10 == card // 10) for kind, n in builds):
        raise UserError(f"this GPU is sm_{card}, and PyTorch was built for {', '.join(built_for)}: {OTHER_BUILD}")


def has_bf16(device: torch.device) -> bool:
    """In hardware: emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def gflops(device: torch.device) -> float:
    """A rough rate, for telling the user how long a job will take."""
    return (3000 if device.type != "cpu" else 80 * usable_cores()) * (4 if has_bf16(device) else 1)


def fastest_precision(device: torch.device, is_large: bool) -> str:
    """Small networks gain more from a CUDA graph, which fp16's loss scaling is kept out of."""
    if has_bf16(device):
        return "bf16"
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7
    return "fp16" if has_tensor_cores and is_large else "fp32"


def image_layout(device: torch.device) -> torch.memory_format:
    """On MPS, BatchNorm's gradient is wrong in channels-last (pytorch#175189)."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def tune(device: torch.device, bf16: bool, deterministic: bool = False) -> None:
    """Process-wide settings, for the commands only. Call it before the first large tensor is made."""
    torch.set_flush_denormal(True)  # weight decay drives unused weights into denormals, which are slow
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS needs it to be deterministic
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = not deterministic
        torch.set_float32_matmul_precision("high" if bf16 else "highest")
        torch.use_deterministic_algorithms(deterministic)
    elif platform.libc_ver()[0] == "glibc":
        # Every step would otherwise return its activations to the kernel and fault them back in, page by page.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, -1 if bf16 else 1 << 30)
        if bf16:  # activations of half the size leave room to keep the largest too, at 40 to 70% more memory
            libc.mallopt(M_MMAP_MAX, 0)


def inference_batch_size(device: torch.device, image_size: int) -> int:
    pixels, most = (1_650_000, 256) if device.type == "cpu" else (13_000_000, 2048)
    return max(4, min(most, pixels // image_size**2))


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def random_state(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state()] + ([] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state()])


def restore_random_state(states: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    if device.type != "cpu" and states[-1].shape == random_state(device)[-1].shape:  # it began on this kind of device
        torch.get_device_module(device).set_rng_state(states[-1])
