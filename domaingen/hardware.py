"""Choosing the device and the precision, and setting the process up to run fast on them."""

import ctypes
import os
import platform
import re
import shlex
import sys
from functools import cache

import numpy as np
import torch
from joblib import cpu_count
from torch import Tensor

from domaingen.errors import UserError

# From glibc's malloc.h
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4

PIP = f"{shlex.quote(sys.executable)} -m pip"  # a bare `pip` would miss the .venv of run_all.sh
OTHER_BUILD = (
    "install a build that fits from https://pytorch.org/get-started/locally/. For an older card or driver that is\n"
    f"  {PIP} install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126\n"
    "To do without the GPU, give --device cpu."
)
BYTES_PER_PIXEL = 400  # of a large network's activations in inference, with room to spare


def usable_gpus() -> list[str]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [f"cuda:{i}" for i in range(count)]
    if torch.backends.mps.is_available():
        gpus.append("mps")
    return gpus


@cache
def usable_cores() -> int:
    """Physical cores, within any container quota and OMP_NUM_THREADS."""
    return min(cpu_count(), torch.get_num_threads())


def pick_device(name: str) -> torch.device:
    wants_cuda = name.startswith(("auto", "cuda"))
    if wants_cuda and torch.cuda.device_count() and not torch.cuda.is_available():
        raise UserError(
            f"the NVIDIA driver is too old for PyTorch's CUDA {torch.version.cuda}. Update it, or {OTHER_BUILD}"
        )
    usable = [*usable_gpus(), "cpu"]
    chosen = {"auto": usable[0], "cuda": "cuda:0"}.get(name, name)
    if chosen not in usable:
        raise UserError(f"--device {name} is not available here. Choose from: auto, {', '.join(usable)}")
    if chosen.startswith("cuda"):
        require_kernels(torch.cuda.get_device_capability(chosen), torch.cuda.get_arch_list())
    return torch.device(chosen)


def require_kernels(capability: tuple[int, int], built_for: list[str]) -> None:
    """Code for sm_86 runs on later cards of its own generation, and code for compute_86 on all later cards."""
    card = 10 * capability[0] + capability[1]
    builds = re.findall(r"(sm|compute)_(\d+)", " ".join(built_for))
    for kind, number in builds:
        is_same_generation = int(number) // 10 == card // 10
        if int(number) <= card and (kind == "compute" or is_same_generation):
            return
    if builds:
        raise UserError(f"this GPU is sm_{card}, and PyTorch was built for {', '.join(built_for)}: {OTHER_BUILD}")


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware has it. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def gflops(on_gpu: bool) -> float:
    """A rough rate, for telling the user how long a job will take."""
    if on_gpu:
        return 6000
    return usable_cores() * (220 if has_bf16(torch.device("cpu")) else 80)


def fastest_precision(device: torch.device, is_large: bool) -> str:
    """A small network stays out of fp16: loss scaling cannot be part of a CUDA graph, which gains it more."""
    if has_bf16(device):
        return "bf16"
    has_tensor_cores = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7
    return "fp16" if has_tensor_cores and is_large else "fp32"


def image_layout(device: torch.device) -> torch.memory_format:
    """On MPS, BatchNorm's gradient is wrong in channels-last (pytorch#175189)."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def tune(device: torch.device, half_precision: bool, deterministic: bool = False) -> None:
    """These settings hold for the whole process. Call it before the first large tensor is made."""
    torch.set_flush_denormal(True)  # weight decay drives unused weights into denormals, which are slow
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS needs it to be deterministic
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = not deterministic
        torch.backends.cudnn.allow_tf32 = half_precision
        torch.set_float32_matmul_precision("high" if half_precision else "highest")
        torch.use_deterministic_algorithms(deterministic)
    elif platform.libc_ver()[0] == "glibc":
        # Every step would otherwise return its activations to the kernel and fault them back in, page by page.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, -1 if half_precision else 1 << 30)
        if half_precision:  # activations of half the size leave room to keep the largest too
            libc.mallopt(M_MMAP_MAX, 0)


def free_memory(device: torch.device) -> int:
    """The bytes of a CUDA card that this process can still use, within its share of the card."""
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    unused_cache = torch.cuda.memory_reserved(device) - allocated
    share = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + unused_cache, share - allocated)


def inference_batch_size(device: torch.device, image_size: int) -> int:
    if device.type == "cpu":  # a batch of this size stays in the cache
        return max(4, min(256, 1_650_000 // image_size**2))
    size = min(2048, 13_000_000 // image_size**2)
    while device.type == "cuda" and size > 4 and size * image_size**2 * BYTES_PER_PIXEL > free_memory(device):
        size //= 2
    return max(4, size)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copies to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def random_state(device: torch.device) -> list[Tensor]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state())
    return states


def restore_random_state(states: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    began_on_this_kind = states[-1].shape == random_state(device)[-1].shape
    if device.type != "cpu" and began_on_this_kind:
        torch.get_device_module(device).set_rng_state(states[-1])
