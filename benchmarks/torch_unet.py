"""LRDG's U-Net in plain PyTorch, with the layer names of `dgjax.nets.unet`."""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, inputs: int, middle: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, middle, 3, padding=1)
        self.bn1 = nn.BatchNorm2d(middle)
        self.conv2 = nn.Conv2d(middle, outputs, 3, padding=1)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())).relu_()


class UNet(nn.ModuleDict):
    def __init__(self, width: int = 64, depth: int = 4) -> None:
        super().__init__({"in": Block(3, width, width), "out": nn.Conv2d(width, 3, 1)})
        self.depth = depth
        channels = [width * 2**level for level in range(depth)]
        deeper = [*channels[1:], channels[-1]]
        shallower = [width, *channels[:-1]]
        for level, here in enumerate(channels):
            self[f"down{level + 1}"] = Block(here, deeper[level], deeper[level])
            self[f"up{depth - level}"] = Block(2 * here, here, shallower[level])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        maps = [self["in"](x)]
        for level in range(1, self.depth + 1):
            maps.append(self[f"down{level}"](functional.max_pool2d(maps[-1], 2)))
        x = maps.pop()
        for level in range(1, self.depth + 1):
            skip = maps.pop()
            x = functional.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
            if x.shape[2:] != skip.shape[2:]:
                x = functional.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = self[f"up{level}"](torch.cat([skip, x], 1))
        return self["out"](x)
