"""Two small networks that train on a CPU in minutes: `python -m benchmarks.small_models`.

The flow learns scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, 1998),
enlarged to 16 x 16 and jittered. The policy learns generated reaching motions.
"""

import itertools
import math
from pathlib import Path

import torch
from diffusers import DDPMScheduler
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from tqdm import trange

import fewstep

CACHE = Path(__file__).parent / "cache"
NO_LABEL = 10


def policy_scheduler():
    return DDPMScheduler(
        num_train_timesteps=100, beta_schedule="squaredcos_cap_v2", clip_sample=True
    )


def digits(count, generator):
    data = load_digits()
    rows = torch.randint(len(data.target), (count,), generator=generator)
    images = torch.tensor(data.images, dtype=torch.float32)[rows, None] / 16
    affine = 1.15 * torch.eye(2, 3) + 0.08 * torch.randn(count, 2, 3, generator=generator)
    grid = functional.affine_grid(affine, (count, 1, 16, 16), align_corners=False)
    images = functional.grid_sample(images, grid, mode="bicubic", align_corners=False)
    return 2 * images.clamp(0, 1) - 1, torch.tensor(data.target)[rows]


def motions(count, generator, task=None):
    """16 planar waypoints from a start to a goal, passing on either side of the straight line."""
    if task is None:
        task = 1.6 * torch.rand(count, 4, generator=generator) - 0.8
    start, goal = task[:, None, :2], task[:, None, 2:]
    side, pace, wobble = torch.randn(3, count, 1, 1, generator=generator)
    way = torch.linspace(0, 1, 16)[:, None] ** torch.exp(0.25 * pace)
    normal = functional.normalize((goal - start).flip(-1) * torch.tensor([1, -1]), dim=-1)
    detour = (0.35 * side.sign() + 0.08 * side) * torch.sin(math.pi * way)
    detour = detour + 0.05 * wobble * torch.sin(3 * math.pi * way)
    return (start + way * (goal - start) + detour * normal).clamp(-1, 1), task


def time_features(t):
    angles = t[:, None] * torch.logspace(0, 2, 16)
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class Block(nn.Module):
    def __init__(self, conv, width):
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.first, self.second = (conv(width, width, 3, padding=1) for _ in range(2))
        self.film = nn.Linear(64, 2 * width)

    def forward(self, x, context):
        scale, shift = self.film(context).view(len(x), 2, -1, *[1] * (x.ndim - 2)).unbind(1)
        hidden = self.first(functional.silu(self.norm(x))) * (1 + scale) + shift
        return x + self.second(functional.silu(hidden))


class UNet(nn.Module):
    def __init__(self, conv, up, channels, widths):
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.time = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Linear(64, 64))
        self.enter = conv(channels, widths[0], 3, padding=1)
        self.leave = conv(widths[0], channels, 3, padding=1)
        self.down = nn.ModuleList(conv(a, b, 2, stride=2) for a, b in pairs)
        self.up = nn.ModuleList(up(b, a, 2, stride=2) for a, b in pairs)
        self.encode = nn.ModuleList(Block(conv, width) for width in widths[1:])
        self.decode = nn.ModuleList(Block(conv, width) for width in widths[:-1])

    def forward(self, x, t, condition):
        context = functional.silu(self.time(time_features(t)) + condition)
        skips = [self.enter(x)]
        for down, block in zip(self.down, self.encode, strict=True):
            skips.append(block(down(skips[-1]), context))
        x = skips.pop()
        for up, block in zip(self.up[::-1], self.decode[::-1], strict=True):
            x = block(up(x) + skips.pop(), context)
        return self.leave(x)


class Flow(nn.Module):
    steps = 3000

    def __init__(self):
        super().__init__()
        self.unet = UNet(nn.Conv2d, nn.ConvTranspose2d, 1, (16, 32, 64))
        self.label = nn.Embedding(NO_LABEL + 1, 64)

    def forward(self, x, t, labels):
        return self.unet(x, t, self.label(labels))

    def loss(self, data, labels):
        noise, t = torch.randn_like(data), torch.rand(len(data))
        labels = torch.where(torch.rand(len(data)) < 0.15, NO_LABEL, labels)
        x = fewstep.RectifiedFlow().add_noise(data, noise, t)
        return functional.mse_loss(self(x, t, labels), noise - data)


class Policy(nn.Module):
    """Like many robot policies, it truncates its timestep to an integer."""

    steps = 5000

    def __init__(self):
        super().__init__()
        self.unet = UNet(nn.Conv1d, nn.ConvTranspose1d, 2, (32, 64, 64))
        self.task = nn.Sequential(nn.Linear(4, 64), nn.SiLU(), nn.Linear(64, 64))
        self.schedule = fewstep.DiscreteVP(policy_scheduler().betas, integer=True)

    def forward(self, x, t, task):
        return self.unet(x.mT, t.long() / 100, self.task(task)).mT

    def loss(self, data, task):
        noise, t = torch.randn_like(data), torch.randint(100, (len(data),))
        return functional.mse_loss(self(self.schedule.add_noise(data, noise, t), t, task), noise)


def trained(network, examples):
    """The network with cached weights, trained first if there are none."""
    path = CACHE / f"{network.__name__.lower()}.safetensors"
    torch.manual_seed(0)
    net = network()
    if not path.exists():
        data, conditions = examples(100_000, torch.Generator().manual_seed(0))
        optimiser = torch.optim.AdamW(net.parameters(), fused=True)
        rate = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, net.steps, pct_start=0.05)
        for _ in trange(net.steps, desc=f"training {network.__name__}", mininterval=10):
            rows = torch.randint(len(data), (96,))
            optimiser.zero_grad()
            net.loss(data[rows], conditions[rows]).backward()
            nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimiser.step()
            rate.step()
        CACHE.mkdir(exist_ok=True)
        save_file(net.state_dict(), path)
    net.load_state_dict(load_file(path))
    return net.eval()


if __name__ == "__main__":
    trained(Policy, motions)
    trained(Flow, digits)
