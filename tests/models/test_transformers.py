"""Small transformers, written as their libraries write them, through our own `quantize`."""

import io

import numpy as np
import onnx
import pytest

import tvm_cudnn_int8 as ci8
from support.arena import assert_arena_is_tight
from support.layer_by_layer import onnx_layers
from support.running import ops_of

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
WIDTH, HEADS, TOKENS = 32, 2, 16


class Block(nn.Module):
    """With a rotary embedding and a gated unit."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)])
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.register_buffer("angles", torch.rand(TOKENS, WIDTH // HEADS))

    def rotated(self, x):
        first, second = x.chunk(2, -1)
        return x * self.angles.cos() + torch.cat([-second, first], -1) * self.angles.sin()

    def forward(self, x, mask=None):
        qkv = self.qkv(self.norms[0](x)).reshape(-1, TOKENS, 3, HEADS, WIDTH // HEADS)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        mixed = F.scaled_dot_product_attention(self.rotated(q), self.rotated(k), v, mask)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, value = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Text(nn.Module):
    """It counts positions as RoBERTa does, and pools as CLIP does."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, WIDTH), nn.Embedding(TOKENS + 1, WIDTH)
        self.block, self.norm, self.head = Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 8)

    def forward(self, ids, mask):
        is_word = ids.ne(1).int()
        x = self.words(ids) + self.places(is_word.cumsum(1) * is_word)
        x = self.norm(self.block(x, mask[:, None, None].bool()))
        return self.head(x[torch.arange(x.shape[0]), ids.int().argmax(-1)])


class Vision(nn.Module):
    """It pads and resizes its positions by sizes that it reads, and pools with a learned query."""

    def __init__(self):
        super().__init__()
        self.stem, self.patches = nn.Conv2d(3, 16, 3, 2), nn.Conv2d(16, WIDTH, 2, 2)
        self.places = nn.Parameter(torch.randn(1, WIDTH, 6, 6))
        self.query = nn.Parameter(torch.randn(1, 1, WIDTH))
        self.block, self.norm = Block(), nn.LayerNorm(WIDTH)
        self.pool = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, x):
        size = x.shape[-1]
        half = torch.ceil(size / 2) if torch.is_tensor(size) else -(-size // 2)
        rest = (half - 1) * 2 + 3 - size
        rest = rest.long() if torch.is_tensor(rest) else rest
        x = self.patches(self.stem(F.pad(x, (0, rest, 0, rest))).relu())
        x = x + F.interpolate(self.places, x.shape[2:], mode="bicubic")
        x = self.norm(self.block(x.flatten(2).transpose(1, 2)))
        return self.pool(self.query.repeat(x.shape[0], 1, 1), x, x)[0][:, 0]


def samples(network, count):
    random = np.random.default_rng(count)
    if network is Vision:
        return {"x": random.normal(size=(count, 3, 16, 16)).astype("f4")}
    mask = np.arange(TOKENS) < random.integers(4, TOKENS, (count, 1))
    return {"ids": np.where(mask, random.integers(2, 50, mask.shape), 1), "mask": mask.astype(int)}


def exported(module, feeds, dynamo):
    arguments, names = tuple(map(torch.from_numpy, feeds.values())), list(feeds)
    if dynamo:
        shapes = [{0: torch.export.Dim.DYNAMIC} for _ in names]
        return torch.onnx.export(
            module, arguments, input_names=names, dynamic_shapes=shapes, dynamo=True
        ).model_proto
    file, axes = io.BytesIO(), {name: {0: "batch"} for name in names}
    settings = {"input_names": names, "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(module, arguments, file, dynamo=False, **settings)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("network", [Text, Vision])
def test_it_is_one_region_and_right_in_every_layer(network, dynamo):
    torch.manual_seed(0)
    module, feeds = network().eval(), samples(network, 3)
    quantized = ci8.quantize(exported(module, samples(network, 2), dynamo), samples(network, 16))
    model = ci8.compile(quantized, device="cpu")
    assert (model.report.regions, model.report.declined) == (1, ())
    assert "softmax" not in ops_of(model) and model.report.int8_products >= 5
    assert_arena_is_tight(quantized)

    _, (output, *layers) = onnx_layers(quantized, feeds)
    assert {layer.ours.dtype.kind for layer in layers} >= {"f", "i"}
    is_right = [one.is_nearest if one.is_quantized else one.is_nearest_half for one in layers]
    assert [one.name for one, right in zip(layers, is_right, strict=True) if not right] == []
    np.testing.assert_allclose(output.ours, output.theirs, 1e-5, 1e-5)
    np.testing.assert_allclose(model(**feeds), output.ours, 1e-5, 1e-5)
