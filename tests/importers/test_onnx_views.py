"""ONNX's ways to move elements stay in the region when the batch is open."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnx.numpy_helper import from_array

import tvm_cudnn_int8 as ci8

# y is [batch, 8, 4, 6], and n is [batch].
FORMS = {
    "tile": "z = Tile(y, twice)",
    "flip": "z = Slice(y, last, lowest, three, last)",
    "up to the batch": "ends = Concat<axis=0>(n, three)\nz = Slice(y, zeros, ends, firsts)",
    "depth to space": 'z = DepthToSpace<blocksize=2, mode="CRD">(y)',
    "space to depth": "z = SpaceToDepth<blocksize=2>(y)",
    "reflected channels": 'z = Pad<mode="reflect">(y, pads)',
    "a gather": "z = Gather<axis=2>(y, pairs)",
    "a tiled token": "times = Concat<axis=0>(n, ones)\nt = Tile(token, times)\n"
    "z = Concat<axis=2>(t, y)",
    "projected positions": "times = Concat<axis=0>(n, ones)\nt = Expand(token, times)\n"
    "s = CumSum(t, axis)\np = Conv(s, w)\nz = Add(y, p)",
    "an expand of windows": "a = Reshape(y, windows)\nb = ReduceMax<axes=[2]>(a)\ns = Shape(a)\n"
    "c = Expand(b, s)\nd = Sub(a, c)\nwhole = Shape(y)\nz = Reshape(d, whole)",
    "a mask's rows": "count = Squeeze(n)\nr = Range(zero, count, one)\nu = Unsqueeze(r, inner)\n"
    "size = Concat<axis=0>(n, three, single)\ni = Expand(u, size)\nj = Expand(columns, size)\n"
    "both = Concat<axis=2>(i, j)\nz = GatherND(y, both)",
}
INTEGERS = {
    "twice": [1, 2, 1, 2],
    "last": [-1],
    "lowest": [-(2**62)],
    "three": [3],
    "zeros": [0, 0],
    "firsts": [0, 1],
    "pads": [0, 2, 0, 1, 0, 1, 0, 0],
    "pairs": [[0, -1], [2, 2]],
    "ones": [1, 1, 1],
    "axis": 3,
    "windows": [-1, 8, 6],
    "zero": 0,
    "one": 1,
    "single": [1],
    "inner": [1, 2],
    "columns": [[5], [-1], [0]],
}


@pytest.mark.parametrize("form", FORMS)
def test_form_is_offloaded(form):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 17]>
    g (float[batch,8,4,6] x) => (float[] z) {{
        y = Conv(x, w)  n = Shape<end=1>(x)  {FORMS[form]}
    }}""")
    random = np.random.default_rng(0)
    shapes = {"x": (3, 8, 4, 6), "w": (8, 8, 1, 1), "token": (1, 8, 1, 6)}
    arrays = {name: random.integers(-9, 9, shape).astype("f4") for name, shape in shapes.items()}
    x = arrays.pop("x")
    arrays |= {name: np.array(values) for name, values in INTEGERS.items()}
    model.graph.initializer.extend(from_array(array, name) for name, array in arrays.items())
    compiled = ci8.compile(model, device="cpu")
    assert (compiled.report.regions, compiled.report.declined) == (1, ())
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_array_equal(compiled(x), expected)
