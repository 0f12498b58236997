"""Inference in bf16 on a CPU, where a transformer's stock layers reach only half of the hardware's rate.

A stock linear layer rounds its weights and lays them out for the processor at every call. Here that is done once.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

USUAL_ROWS = 2048  # oneDNN chooses the layout for about this many tokens at a time

# These tensors can be neither copied nor saved, so the layers do not hold them.
_packed: WeakKeyDictionary[nn.Module, Tensor] = WeakKeyDictionary()


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or not (x.is_cpu and torch.is_autocast_enabled("cpu")):
            return super().forward(x)
        if self not in _packed:
            _packed[self] = torch.ops.mkldnn._reorder_linear_weight(self.weight.bfloat16(), USUAL_ROWS)
        bias = None if self.bias is None else self.bias.bfloat16()
        return torch.ops.mkldnn._linear_pointwise(x.bfloat16(), _packed[self], bias, "none", [], "")


def use_packed_weights(backbone: nn.Module) -> None:
    # PyTorch's fused attention is fast in bf16 only with Intel's AMX. Elsewhere two plain products take half its time.
    has_amx = torch.cpu.get_capabilities().get("amx_bf16")
    for layer in backbone.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear
        if hasattr(layer, "fused_attn") and not has_amx:  # it is a switch of timm's
            layer.fused_attn = False  # type: ignore[assignment]
