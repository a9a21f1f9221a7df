"""DFlash2's convolutions along a block, before and after each attention and MLP."""

from collections.abc import Callable

from torch import Tensor

from ...core.errors import StartupError
from ...layers.linear import ReplicatedLinear
from ...layers.weight_loader import WeightLoader
from .config import BlockDrafterConfig

Sublayer = Callable[[Tensor], Tensor]


class BlockConvolution:
    """Each tap is a fixed vector, plus a term from the sublayer's input that a group of channels shares."""

    def __init__(self, name: str, config: BlockDrafterConfig, loader: WeightLoader) -> None:
        hidden_size = config.model.hidden_size
        num_taps = config.settings.get("conv_kernel_size", 2)
        group_size = config.settings.get("conv_group_size", 16)
        if group_size < 1 or hidden_size % group_size or not 0 < num_taps <= config.block_size:
            raise StartupError("its conv_group_size or conv_kernel_size does not fit its layers")
        num_groups = hidden_size // group_size
        self._shape = (-1, config.block_size, num_groups, group_size)
        base = loader.weights.take(f"{name}.base_kernel", (2, num_taps, hidden_size))
        self._base = base.to(loader.ops.device).float().view(2, num_taps, num_groups, group_size).clone()
        self._projection = ReplicatedLinear(f"{name}.kernel_projection", hidden_size, 2 * num_taps * num_groups, loader)

    def around(self, sublayer: Sublayer, x: Tensor) -> Tensor:
        terms = self._projection(x).view(*self._shape[:2], *self._base.shape[:3], 1)
        before, after = (terms + self._base).unbind(2)
        return self._convolve(sublayer(self._convolve(x, before)), after)

    def _convolve(self, x: Tensor, taps: Tensor) -> Tensor:
        blocks = x.view(self._shape)
        result = blocks * taps[:, :, 0]
        for distance in range(1, taps.shape[2]):
            result[:, distance:].addcmul_(blocks[:, :-distance], taps[:, distance:, distance])
        return result.to(x.dtype).view(x.shape)


def around(convolution: BlockConvolution | None, sublayer: Sublayer, x: Tensor) -> Tensor:
    return convolution.around(sublayer, x) if convolution else sublayer(x)
