"""A ResNet whose BatchNorm statistics are frozen trains faster with each BatchNorm folded into its convolution.

Such a BatchNorm only scales and shifts each channel. Doing that to the weights, at every step, gives the same gradients
and spares several passes over the activations, and the memory for half of them.
"""

from torch import Tensor, nn
from torch.func import functional_call
from torchvision.models import resnet


def convolve_and_normalise(convolution: nn.Module, norm: nn.Module, x: Tensor) -> Tensor:
    """A method may have replaced either layer, and then they run as they are."""
    if norm.training or type(norm) is not nn.BatchNorm2d or not isinstance(convolution, nn.Conv2d):
        return norm(convolution(x))
    if convolution.bias is not None or norm.weight is None or norm.running_mean is None or norm.running_var is None:
        return norm(convolution(x))
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    folded = {"weight": convolution.weight * scale.view(-1, 1, 1, 1), "bias": norm.bias - norm.running_mean * scale}
    return functional_call(convolution, folded, x)


def shortcut(downsample: nn.Module | None, x: Tensor) -> Tensor:
    if isinstance(downsample, nn.Sequential) and len(downsample) == 2:
        return convolve_and_normalise(downsample[0], downsample[1], x)
    return x if downsample is None else downsample(x)


class BasicBlock(resnet.BasicBlock):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(convolve_and_normalise(self.conv1, self.bn1, x))
        out = convolve_and_normalise(self.conv2, self.bn2, out)
        out += shortcut(self.downsample, x)
        return self.relu(out)


class Bottleneck(resnet.Bottleneck):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        out = self.relu(convolve_and_normalise(self.conv1, self.bn1, x))
        out = self.relu(convolve_and_normalise(self.conv2, self.bn2, out))
        out = convolve_and_normalise(self.conv3, self.bn3, out)
        out += shortcut(self.downsample, x)
        return self.relu(out)


def use_folding(network: nn.Module) -> None:
    for block in network.modules():
        if type(block) is resnet.BasicBlock:
            block.__class__ = BasicBlock
        elif type(block) is resnet.Bottleneck:
            block.__class__ = Bottleneck
