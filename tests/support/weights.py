"""Weights for tests, and exact comparison."""

import torch
from torch import nn

from p2psync.tensors import views

ALL_DTYPES = list(views._TORCH_DTYPES.values())


def bits(tensor):
    return tensor.detach().view(views.INTEGERS[tensor.element_size()])


def assert_same(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(actual[name]), bits(tensor)), name


def clone(state):
    return {name: bits(tensor).clone().view(tensor.dtype) for name, tensor in state.items()}


def random_bits(shape, dtype, generator):
    """Any bit pattern, so floats include NaNs with payloads, infinities and subnormals."""
    width = torch.empty(0, dtype=dtype).element_size()
    count = torch.Size(shape).numel()
    if not count:
        return torch.empty(shape, dtype=dtype)
    high = 2 if dtype is torch.bool else 256
    return torch.randint(high, (count * width,), dtype=torch.uint8, generator=generator).view(dtype).reshape(shape)


class Run:
    """fp32 masters that drift as under Adam, so that about 1% of their bf16 view changes in a step."""

    def __init__(self, seed=0, shapes=None):
        self.generator = torch.Generator().manual_seed(seed)
        shapes = shapes or {"embed": (1500, 512), "layer.weight": (300, 301), "layer.bias": (7,)}
        self.masters = {name: 0.02 * torch.randn(shape, generator=self.generator) for name, shape in shapes.items()}

    def state(self):
        return {name: master.bfloat16() for name, master in self.masters.items()}

    def step(self, rate=3e-7):
        for master in self.masters.values():
            master += rate * torch.randn(master.shape, generator=self.generator)
        return self.state()


class TiedModel(nn.Module):
    def __init__(self, tied=True, width=96):
        super().__init__()
        self.embed = nn.Embedding(6000, width)
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 6000, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)))

    def train_step(self):
        optimizer = torch.optim.Adam(self.parameters(), 1e-4)
        tokens = torch.randint(6000, (16,))
        nn.functional.cross_entropy(self(tokens), tokens.roll(1)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def to_serving(self):
        """bf16 parameters, and buffers as they are."""
        for parameter in self.parameters():
            parameter.data = parameter.data.bfloat16()
        return self

    def serving_state(self):
        state = self.state_dict(keep_vars=True)
        return {name: value.bfloat16() if isinstance(value, nn.Parameter) else value for name, value in state.items()}
