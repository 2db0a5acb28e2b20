"""The benchmark's own networks, narrowed, from PyTorch through onnxruntime's quantizer."""

import dataclasses
import importlib.util
from pathlib import Path

import numpy as np
import pytest

from support.processes import run_python

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("model_table")]
NETWORKS = {
    "unet": "UNet(width=4)",
    "yolo": "Yolo(width=4, classes=3)",
    "centernet": "CenterNet(torch.nn.Conv2d(3, 24, 16, 16), (24, 16, 16, 8))",
}
SIZE = 96


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if importlib.util.find_spec("torch") is None:
        pytest.skip("needs torch")
    folder = tmp_path_factory.mktemp("model_table")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
        code = f"""
            import pathlib, torch
            from model_table.networks import CenterNet, UNet, Yolo
            from model_table.producers import Row, produce
            for name, network in {NETWORKS}.items():
                produce(Row(name, name, name, size={SIZE}), pathlib.Path(), eval(network))
        """
        run_python(code, folder)
        yield folder


def compile_and_check(name, folder, answers=None):
    from model_table import ours, rows

    row = rows.Row(name, name, name, size=SIZE)
    model = ours.compile_row(row, folder, "cpu")
    return ours.check(model, dataclasses.replace(row, name=answers or name), folder, batch=3)


@pytest.mark.parametrize("name", NETWORKS)
def test_it_is_one_region_and_agrees(name, folder):
    facts = compile_and_check(name, folder)
    assert facts["convs_offloaded"] == facts["convs_total"] > 10
    assert (facts["regions"], facts["declined"]) == (1, [])
    assert facts["agrees"], facts


def test_the_check_notices_outputs_that_are_a_pixel_off(folder):
    shifted = {key: np.roll(y, 1, -1) for key, y in np.load(folder / "unet.npz").items()}
    np.savez(folder / "shifted.npz", **shifted)
    assert not compile_and_check("unet", folder, answers="shifted")["agrees"]


def test_the_mean_counts_a_network_once(folder):
    from model_table.table import render

    speedups = {"resnet18": 2, "resnet50_symmetric": 9, "resnet50_uint8": 8, "yolo": 7, "bert": 3}
    text = render({name: {1: {"ours": 1, "peer": peer}} for name, peer in speedups.items()}, [1])
    assert "geometric mean 4.00 over 2 classic networks" in text
    assert "geometric mean 3.00 over 1 recent networks" in text


def test_timed_results_are_checked(folder):
    from model_table import ours, rows

    contestant = ours.Ours(rows.Row("unet", "unet", "unet", size=SIZE), folder, 1, "cpu")
    contestant.milliseconds(1)
    assert "profile" in contestant.conclude()
    result = contestant._contestant.results[0]
    result.copyfrom(np.roll(result.numpy(), 1))
    with pytest.raises(ValueError, match="another result"):
        contestant.conclude()
