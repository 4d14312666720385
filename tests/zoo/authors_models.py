"""The authors' two networks and their checkpoints, rebuilt in plain torch from the published layout."""

import enum
import math
import sys
from types import ModuleType
from unittest import mock

import torch
from torch import nn

POSENCS = ("isofpe", "fourier", "sincos", "lfpe", "learnable", "none")


def fourier(points, matrix):
    phases = 2 * math.pi * points @ matrix.T
    return torch.cat([phases.sin(), phases.cos()], dim=-1)


class Positions(nn.Module):
    """A table, or for LFPE the matrix behind it. With `class_row`, row 0 is the class token's."""

    def __init__(self, posenc, grid, width, class_row):
        super().__init__()
        self.posenc = posenc
        self.points = torch.cartesian_prod(*(torch.linspace(0, 1, count) for count in grid))
        if class_row:
            self.points = torch.cat([torch.tensor([[2.0, 2.0]]), self.points])
        matrix = torch.randn(width // 2, len(grid))
        if posenc == "lfpe":
            self.positions = nn.ParameterDict({"pos_emb": matrix})
        elif posenc == "lsfpe":  # Its matrix is not saved.
            self.positions = nn.ParameterDict({"scale": torch.ones(len(grid))})
        elif posenc in ("isofpe", "fourier"):
            self.register_buffer("positions", fourier(self.points, matrix)[None])
        elif posenc != "none":  # An importer must take any table as it is.
            self.register_buffer("positions", torch.randn(1, len(self.points), width))

    def forward(self, tokens):
        if self.posenc == "lfpe":
            return tokens + fourier(self.points, self.positions["pos_emb"])
        return tokens + getattr(self, "positions", 0)


class Attention(nn.Module):
    def __init__(self, width, heads, head_width):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.to_qkv = nn.Linear(width, 3 * heads * head_width, bias=False)
        self.to_out = nn.Sequential(nn.Linear(heads * head_width, width))

    def forward(self, tokens):
        parts = self.to_qkv(self.norm(tokens)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        weights = (q @ k.mT / math.sqrt(q.shape[-1])).softmax(dim=-1)
        return self.to_out((weights @ v).transpose(1, 2).flatten(2))


class ChestX(nn.Module):
    def __init__(self, posenc, width=24, layers=2, heads=2, head_width=8, mlp=32):
        super().__init__()
        self.cls_token = nn.Parameter(torch.randn(1, 1, width))
        self.to_patch_embedding = nn.Sequential(
            nn.Unfold(16, stride=16), nn.LayerNorm(256), nn.Linear(256, width), nn.LayerNorm(width)
        )
        self.pos_embedding = Positions(posenc, (14, 14), width, class_row=True)
        self.transformer = nn.ModuleDict({"layers": nn.ModuleList(), "norm": nn.LayerNorm(width)})
        for _ in range(layers):
            net = [nn.LayerNorm(width), nn.Linear(width, mlp), nn.GELU(), nn.Dropout(), nn.Linear(mlp, width)]
            block = [Attention(width, heads, head_width), nn.ModuleDict({"net": nn.Sequential(*net)})]
            self.transformer.layers.append(nn.ModuleList(block))
        self.cls_head = nn.Linear(width, 20)

    def forward(self, image):
        tokens = self.to_patch_embedding[1:](self.to_patch_embedding[0](image).mT)
        tokens = self.pos_embedding(torch.cat([self.cls_token.expand(len(image), -1, -1), tokens], dim=1))
        for attention, mlp in self.transformer.layers:
            tokens = tokens + attention(tokens)
            tokens = tokens + mlp.net(tokens)
        return self.cls_head(self.transformer.norm(tokens)[:, 0])


class EchoNet(nn.Module):
    def __init__(self, posenc, width=24, layers=2, heads=2, mlp=32):
        super().__init__()
        self.class_token = nn.Parameter(torch.randn(1, 1, width))
        self.cls_positional_encoding = nn.Parameter(torch.randn(1, 1, width))
        self.patch_embed = nn.Conv3d(1, width, (2, 8, 8), (2, 8, 8))
        self.positional_encoding = Positions(posenc, (8, 14, 14), width, class_row=False)
        layer = nn.TransformerEncoderLayer(width, heads, mlp, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)
        self.head = nn.Sequential(nn.LayerNorm(width, eps=1e-6), nn.Linear(width, 1))
        nn.init.constant_(self.head[1].bias, 55.6)

    def forward(self, video):
        tokens = self.positional_encoding(self.patch_embed(video).flatten(2).mT)
        first = (self.class_token + self.cls_positional_encoding).expand(len(video), -1, -1)
        return self.head(self.encoder(torch.cat([first, tokens], dim=1))[:, 0])


@torch.no_grad()
def build(network, posenc, **sizes):
    """A network in which no two layers are alike, no norm is neutral, and attention is far from even."""
    torch.manual_seed(0)
    model = network(posenc, **sizes).eval()
    for weight in model.parameters():
        weight += torch.randn_like(weight) * weight[0].numel() ** -0.5 * (0.2 if weight.dim() == 1 else 1)
    return model


def save_checkpoint(file, model, posenc, by_name=False, **extras):
    """Save as Lightning does, with settings that are members of the enums of a package that we lack."""
    module = ModuleType("posenc.enums")
    settings = {"variance_factors": [0.5, 1.0], "scale": 1.0}
    for key, name, value in [
        ("posenc", "PosEncType", posenc),
        ("model_type", "ModelType", "vit"),
        ("optimizer", "OptimizerType", "sgd"),
        ("scheduler", "SchedulerType", "exp"),
        ("patches", "PatchEmbeddingType", "conv"),
    ]:
        kind = enum.Enum(name, {value.upper(): value}, module=module.__name__)
        kind.__reduce_ex__ = lambda self, _: (
            (getattr, (type(self), self.name)) if by_name else (type(self), (self.value,))
        )
        setattr(module, name, kind)
        settings[key] = kind(value)
    weights = model.state_dict(prefix="model.") | {"loss_function.weight": torch.ones(20)}
    with mock.patch.dict(sys.modules, {"posenc": ModuleType("posenc"), module.__name__: module}):
        torch.save({"epoch": 3, "state_dict": weights, "hyper_parameters": settings, **extras}, file)
    return file
