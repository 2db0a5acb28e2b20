"""Runs the manual's examples, on small stand-ins for the files that they name.

A block is run unless the line before it is `<!-- not run: why -->`, or is `<!-- needs a GPU -->`
and there is none. Commands that install, test or run the benchmarks are passed over.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tvm
from PIL import Image

import tvm_cudnn_int8 as ci8
from support.commands import FloatNet
from support.models import images
from support.processes import child_environment
from tvm_cudnn_int8.importers import import_model

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PASSED_OVER = re.compile(r"^(make |.*(pip install|pytest|benchmarks/)).*\n", re.MULTILINE)
IMAGES = images(2, 224)


def examples(page, has_gpu):
    for note, language, code in BLOCK.findall(page.read_text("utf-8")):
        left_out = note.startswith("not run: ") or (note == "needs a GPU" and not has_gpu)
        if language == "sh":
            code = PASSED_OVER.sub("", code.replace("\\\n", " "))
        if language in ("python", "sh") and code.strip() and not left_out:
            yield language, code


def stand_in():
    net = FloatNet(224)
    x = net.op("Relu", "x", net.conv("resnet.embedder.embedder", "image", 3, 16, 3, strides=[8, 8]))
    x = net.op("GlobalAveragePool", "mean", net.op("Relu", "y", net.conv("second", x, 16, 16)))
    weights = net.constant(net.random.normal(size=(16, 1000)))
    model = net.model(net.op("Gemm", "logits", net.op("Flatten", "features", x), weights))
    model.graph.input[0].name = model.graph.node[0].input[0] = "images"
    return model


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "photos").mkdir()
    for name, image in zip(("cat.jpg", "photos/dog.jpg"), IMAGES, strict=True):
        Image.fromarray(np.uint8(128 + 30 * image.clip(-4, 4).T)).save(folder / name)
    np.save(folder / "images.npy", IMAGES)
    onnx.save(stand_in(), folder / "resnet50.onnx")
    quantized = ci8.quantize(stand_in(), IMAGES, folder / "resnet50_int8.onnx")
    ci8.compile(quantized).save(folder / "resnet50.so")
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "bin").mkdir()
    for name, arguments in (("python", ""), ("tvm-cudnn-int8", "-m tvm_cudnn_int8")):
        (folder / "bin" / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
        (folder / "bin" / name).chmod(0o755)
    return folder


# The Relay page needs another TVM, so tests/relay runs its example.
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name != "relay.md" and any(examples(page, has_gpu=True))],
    ids=lambda page: page.name,
)
def test_examples(page, files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    has_gpu = tvm.cuda(0).exist
    if not has_gpu:
        monkeypatch.setenv("TVM_CUDNN_INT8_EXECUTOR", "reference")
    mod = import_model("resnet50_int8.onnx", None)
    names = {"tvm": tvm, "np": np, "ci8": ci8, "images": IMAGES, "mod": mod}
    for language, code in examples(page, has_gpu):
        if "import torch" in code and not importlib.util.find_spec("torch"):
            pytest.skip("PyTorch is not installed")
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            subprocess.run(["bash", "-ec", code], env=child_environment(), check=True, timeout=300)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_each_promise_names_a_test_that_exists():
    page = (ROOT / "docs" / "reliability.md").read_text("utf-8")
    rows = re.findall(r"^\| (?!Promise).* \| (.*) \|$", page, re.MULTILINE)
    assert len(rows) > 30
    for row in rows:
        named = re.findall(r"`(\S+)::(\w+)`", row)
        assert named, row
        for path, test in named:
            assert f"def {test}(" in (ROOT / "tests" / path).read_text("utf-8"), test


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        prose = BLOCK.sub("", page.read_text("utf-8"))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
