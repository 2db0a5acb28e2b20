"""`torch.compile` with our backend, against eager PyTorch."""

import gc
from unittest import mock

import pytest
import torch
from torch import nn

import tvm_cudnn_int8 as ci8
from support.torch_modules import Found, TwoInputs, assert_near, by_pt2e, classifier, photos
from tvm_cudnn_int8 import _torch_backend

pytestmark = pytest.mark.xdist_group("pytorch")


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Those that the backend has compiled."""
    made = []

    def compile(*arguments, **settings):
        made.append(ci8.compile(*arguments, **settings))
        return made[-1]

    monkeypatch.setattr(_torch_backend, "compile", compile)
    torch.compiler.reset()
    with torch.no_grad():
        yield made


def compiled(module, **settings):
    return torch.compile(module, backend="tvm_cudnn_int8", **settings)


def test_a_module_from_pt2e_at_any_batch(models, place):
    module = by_pt2e(classifier(), photos(8))
    expected = {count: module(photos(count)) for count in (2, 3, 5)}
    fast = compiled(module.to(place), dynamic=True)
    for count in expected:
        assert_near(fast(photos(count).to(place)), expected[count], 0.01)
    assert [(m.report.int8_products, m.report.float_products) for m in models] == [(2, 0)]


@pytest.mark.slow
def test_float16_with_keywords_structure_and_sizes_that_change(models, place):
    module = TwoInputs().eval().to(place, torch.half)
    fast = compiled(module)
    for count, size in ((2, 9), (3, 9), (4, 9), (4, 11), (5, 14)):
        image, shift = (
            x.to(place, torch.half) for x in (photos(count, size), torch.ones(count, 4))
        )
        actual, expected = fast(image, shift=shift), module(image, shift=shift)
        assert type(actual) is Found
        assert_near(actual.logits, expected.logits, 0.005)
        assert_near(actual.extras["maps"][0], expected.extras["maps"][0], 0.005)
    # With nothing open, the batch open, and all three sizes open.
    assert [model.report.convs_offloaded for model in models] == [1, 1, 1]


class Block(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x)
        torch._dynamo.graph_break()
        return y.relu_() if y.mean() < 100 else y


@pytest.mark.slow
def test_graph_breaks_and_blocks_that_share_a_graph(models, place):
    module = nn.Sequential(Block(3, 3, 1), Block(3, 3, 1)).to(place)
    fast, x = compiled(module), photos(2).to(place)
    for _ in range(2):
        assert_near(fast(x), module(x), 2e-3)  # PyTorch's own may use TF32
    assert len(models) == 2


def test_weights_that_change_or_belong_to_another_module(models):
    module, x = classifier(0), photos(2)
    fast = compiled(module)
    for seed in (0, 1):
        module.load_state_dict(classifier(seed).state_dict())
        for _ in range(2):
            assert_near(fast(x), classifier(seed)(x), 1e-5)
    del module, fast
    gc.collect()
    assert_near(compiled(classifier(2))(x), classifier(2)(x), 1e-5)
    assert len(models) == 3


def test_a_weight_that_is_replaced(place):
    module, x = classifier().to(place), photos(2).to(place)
    fast = compiled(module)
    for _ in range(2):
        assert_near(fast(x), module(x), 2e-3)
        assert_near(fast(x), module(x), 2e-3)
        module[-1].weight = nn.Parameter(-module[-1].weight)


def test_a_frozen_module_is_known_by_its_identity(models, place):
    first, second = (
        nn.Sequential(nn.Conv2d(3, 4, 3, stride)).eval().to(place) for stride in (1, 2)
    )
    x = photos(2).to(place)
    fast, other = (compiled(module, options={"frozen": True}) for module in (first, second))
    for _ in range(2):
        assert_near(fast(x), first(x), 2e-3)
        assert_near(other(x), second(x), 2e-3)
    first.load_state_dict(second.state_dict())
    expected = first(x)
    assert_near(fast(x), expected, 2e-3)
    first[0].stride, first[0].weight = (2, 2), nn.Parameter(-first[0].weight)
    assert_near(fast(x), expected, 2e-3)
    with mock.patch.object(nn.functional, "conv2d"):
        assert_near(fast(x), expected, 2e-3)
    assert len(models) == 3
    with pytest.raises(Exception, match="one option is 'frozen', not 'freeze'"):
        compiled(classifier(), options={"freeze": True})(photos(2))


@pytest.mark.slow
def test_a_frozen_module_with_graph_breaks_and_open_sizes(place):
    module = nn.Sequential(Block(3, 3, 1), Block(3, 3, 1)).to(place)
    fast = compiled(module, dynamic=True, options={"frozen": True})
    for count in 2, 3:
        x = photos(count).to(place)
        assert_near(fast(x), module(x), 2e-3)
    module, shift = TwoInputs().eval(), torch.zeros(2, 4)
    fast = compiled(module, options={"frozen": True})
    assert_near(fast(photos(2), shift=shift).logits, module(photos(2), shift=shift).logits, 1e-5)
    with pytest.raises(ValueError, match="training mode"):
        fast.train()(photos(2), shift=shift)


@pytest.mark.slow
def test_python_numbers_that_change_in_inference_mode():
    with torch.inference_mode():
        module, x = classifier(), photos(2)
        fast = compiled(lambda x, gain, shift: module(x * gain) + shift)
        for numbers in ((0.5, 2), (1.5, 3), (2.5, 4)):
            assert_near(fast(x, *numbers), module(x * numbers[0]) + numbers[1], 1e-5)


def test_gradients_and_training_mode():
    with torch.enable_grad(), pytest.raises(RuntimeError, match=r"needs gradients.*no_grad"):
        compiled(classifier())(photos(2))
    module = TwoInputs()
    with pytest.raises(ValueError, match=r"training mode \(it runs batch_norm.*eval"):
        compiled(module)(photos(2), shift=torch.zeros(2, 4))
    assert module.body[1].num_batches_tracked == 0


@pytest.mark.slow
def test_what_a_model_cannot_do_is_left_to_pytorch():
    module, x = classifier(), photos(2)
    with pytest.warns(ci8.DeclinedWarning, match="changes an input"):
        assert torch.equal(compiled(lambda x: module(x.mul_(2)))(x), module(2 * photos(2)))
    assert torch.equal(x, 2 * photos(2))
    with pytest.warns(ci8.DeclinedWarning, match="shares memory"):
        assert compiled(lambda x: (module(x), x[0]))(x)[1].data_ptr() == x.data_ptr()
    with pytest.warns(ci8.DeclinedWarning, match="autocast"), torch.autocast("cpu"):
        assert torch.equal(compiled(module)(x), module(x))
