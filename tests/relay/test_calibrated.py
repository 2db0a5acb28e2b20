"""From `ci8.quantize` through Relay's ONNX importer, as the manual shows."""

import building
import numpy as np
import onnx
import onnxruntime
import tvm
from onnx import parser
from PIL import Image
from tvm import relay

import tvm_cudnn_int8 as ci8


def float_network(random):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        network (float[n, 3, 16, 16] images) => (float[n, 8, 14, 14] y) {
            first = Conv(images, w1)
            positive = Relu(first)
            y = Conv(positive, w2)
        }""")
    for name, shape in (("w1", (16, 3, 3, 3)), ("w2", (8, 16, 1, 1))):
        # Large, so that a range of -8 to 8 would clip most of each tensor.
        weights = random.normal(0, 4, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def test_the_manuals_example_agrees_with_the_float_network(tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    onnx.save(float_network(random), "resnet50.onnx")
    (tmp_path / "photos").mkdir()
    for index in range(16):
        Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8)).save(f"photos/{index}.png")
    shape = [1, 3, 16, 16]
    names = {"ci8": ci8, "tvm": tvm, "relay": relay, "shape": shape}
    names["target"] = building.target_for(device)
    with ci8.options(executor=building.executor_for(device)):
        exec(building.manual_example("from_onnx"), names)
    building.assert_one_region(names["lib"])
    feed = {"images": random.uniform(-1.7, 2.2, shape).astype(np.float32)}
    (expected,) = onnxruntime.InferenceSession("resnet50.onnx").run(None, feed)
    error = building.run(names["lib"], feed, device) - expected
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(expected)
