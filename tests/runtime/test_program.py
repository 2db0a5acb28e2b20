"""The saved program: old ones keep running, and damaged ones are refused before use."""

import json
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi

import tvm_cudnn_int8 as ci8
from support.arena import header_of
from support.running import assert_meets_contract
from tvm_cudnn_int8._runtime import ffi

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAVED = (FIXTURES / "program_v1.bin").read_bytes()
EVERY_OP = (FIXTURES / "program_v2.bin").read_bytes()


def reseal(header, constants, version=1):
    text = json.dumps(header).encode()
    text += b" " * (-(16 + len(text)) % 256)
    body = text + constants
    return struct.pack("<4sIII", b"CI8P", version, zlib.crc32(body), len(text)) + body


def call(program, *tensors):
    ffi.program_module(program)[header_of(program)[0]["regions"][0]["name"]](*tensors)


def test_format_1_still_runs(device):
    case = np.load(FIXTURES / "program_v1.npz")
    output = tvm.runtime.empty(case["expected"].shape, "float32", tvm.device(device))
    with ci8.options(executor="cuda" if device == "cuda" else "reference"):
        call(SAVED, tvm.runtime.tensor(case["input"], tvm.device(device)), output)
    np.testing.assert_array_equal(output.numpy(), case["expected"])


@pytest.mark.parametrize("version", [2, 3])
def test_later_formats_still_run(version, device):
    case, place = np.load(FIXTURES / f"program_v{version}.npz"), tvm.device(device)
    inputs = [tvm.runtime.tensor(case[name], place) for name in case if name.startswith("input")]
    expected = [case[name] for name in case if name.startswith("expected")]
    outputs = [tvm.runtime.empty(array.shape, str(array.dtype), place) for array in expected]
    with ci8.options(executor="cuda" if device == "cuda" else "reference"):
        call((FIXTURES / f"program_v{version}.bin").read_bytes(), *inputs, *outputs)
    for output, array in zip(outputs, expected, strict=True):
        assert_meets_contract(output.numpy(), array, roundings=0)


OPEN = (FIXTURES / "program_v3_open.bin").read_bytes()


def test_format_3_with_open_sizes_still_runs(device):
    case, place = np.load(FIXTURES / "program_v3_open.npz"), tvm.device(device)
    image = tvm.runtime.tensor(case["input"], place)
    output = tvm.runtime.empty(case["expected"].shape, "float32", place)
    with ci8.options(executor="cuda" if device == "cuda" else "reference"):
        call(OPEN, image, tvm_ffi.Shape(image.shape[2:]), output)
        with pytest.raises(ValueError, match=r"input 0 .* must be float32\[2, 3, 6, 6\]"):
            call(OPEN, image, tvm_ffi.Shape((6, 6)), output)
        with pytest.raises(ValueError, match="expected 2 open sizes, and got 0"):
            call(OPEN, image, output)
    np.testing.assert_allclose(output.numpy(), case["expected"], 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (["add", 1, 0], "out of range"),
        (["size", 2], "out of range"),
        (["lookup_float32", 0, 0, 0], "out of range"),
        (["cube", 0], "'cube' is unknown"),
        (["number", 1e300], "out of range"),
        (["index", 9], "damaged"),
    ],
)
def test_inconsistent_formula_is_refused(operation, message):
    header, constants = header_of(OPEN)
    header["regions"][0]["formulas"][1] = operation
    with pytest.raises(ValueError, match=message):
        ffi.program_module(reseal(header, constants, version=3))


def test_newer_format_is_refused_by_name():
    with pytest.raises(ValueError, match=r"format version 99.*upgrade"):
        ffi.program_module(reseal(*header_of(SAVED), version=99))


def test_cut_or_flipped_bytes_are_refused():
    for place in range(0, len(SAVED), 97):
        flipped = bytearray(SAVED)
        flipped[place] ^= 0x10
        for damaged in (SAVED[:place], bytes(flipped)):
            with pytest.raises(ValueError, match="damaged"):
                ffi.program_module(damaged)


def conv_of(region):
    return next(layer for layer in region["layers"] if layer["op"] == "conv")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda r: conv_of(r).update(input=999), "out of range"),
        (lambda r: conv_of(r)["weights"].update(offset=2**40), "out of range"),
        (lambda r: conv_of(r)["weights"].update(size=16), "weights have a wrong size"),
        (lambda r: conv_of(r)["window"]["x"].update(stride=5), "wrong output size"),
        (lambda r: conv_of(r).update(op="sort"), "'sort' is unknown"),
        (lambda r: conv_of(r).pop("groups"), "groups"),
        (lambda r: r["layers"].reverse(), "read too early"),
        (lambda r: r["layers"].pop(), "never written"),
        (lambda r: r["inputs"][0].update(shape=[1]), "wrong shape"),
    ],
)
def test_inconsistent_program_is_refused(damage, message):
    header, constants = header_of(SAVED)
    damage(header["regions"][0])
    with pytest.raises(ValueError, match=message):
        ffi.program_module(reseal(header, constants))


def having(items, field):
    return next(item for item in items if item.get(field))


def steps_of(region):
    return [step for layer in region["layers"] for step in layer["epilogue"]]


def lengthen(lookup):
    lookup["high"] += 1
    lookup["table"]["size"] += 1


def second_slice(region):
    return having([t["within"] for t in region["tensors"] if t.get("within")], "channel")


def given_weights(region):
    return having(region["layers"], "given_weights")["given_weights"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda r: second_slice(r).update(channel=7), "does not fit its host"),
        (lambda r: second_slice(r).update(channel=5), "written twice"),
        (lambda r: having(r["tensors"], "data")["data"].update(size=4), "constant tensor"),
        (lambda r: given_weights(r).update(offset=1), "outside their tensor"),
        (lambda r: given_weights(r).update(strides=[0, -2, 0, 0, 1]), "outside their tensor"),
        (lambda r: having(r["layers"], "rows").update(phase_rows=1), "misses the input"),
        (lambda r: having(r["layers"], "rows").update(fill=128), "fill is outside"),
        (lambda r: having(steps_of(r), "table")["table"].update(size=255), "table has a wrong"),
        (lambda r: having(steps_of(r), "table").update(low=2**30, high=2**30 + 255), "range"),
        (lambda r: lengthen(having(steps_of(r), "table")), "table has a wrong"),
        (
            lambda r: next(s for s in steps_of(r) if s["kind"] == "save").update(kind="tanh"),
            "saved",
        ),
    ],
)
def test_inconsistent_program_of_format_2_is_refused(damage, message):
    header, constants = header_of(EVERY_OP)
    damage(header["regions"][0])
    with pytest.raises(ValueError, match=message):
        ffi.program_module(reseal(header, constants, version=2))


def layer_of(region, op):
    return next(layer for layer in region["layers"] if layer["op"] == op)


def fastest_mode(region, op, view=0):
    return layer_of(region, op)["views"][view]["axes"][-1][-1]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda r: fastest_mode(r, "reduce").update(channel=2), "leaves its tensor"),
        (lambda r: fastest_mode(r, "reduce").update(table=0), "table is too short"),
        (lambda r: layer_of(r, "reduce")["views"][0].update(pixel=-1), "leaves its tensor"),
        (lambda r: fastest_mode(r, "product", 1).update(size=1), "wrong shape"),
        (lambda r: layer_of(r, "embedding")["views"].pop(), "wrong views"),
        (lambda r: layer_of(r, "attention")["views"][1]["axes"].pop(), "wrong rank"),
        (lambda r: layer_of(r, "attention")["result"].update(tensor=0), "not placed in the output"),
        (lambda r: layer_of(r, "normalize").update(groups=3), "does not fit"),
    ],
)
def test_inconsistent_program_of_format_3_is_refused(damage, message):
    header, constants = header_of((FIXTURES / "program_v3.bin").read_bytes())
    damage(header["regions"][0])
    with pytest.raises(ValueError, match=message):
        ffi.program_module(reseal(header, constants, version=3))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"kind": "function", "name": "zeta"}, "'zeta' is unknown"),
        ({"kind": "save", "register": 6}, "out of range"),
        ({"operator": "add", "register": 5, "scale": 1, "zero_point": 0}, "before it is saved"),
        ({"operator": "select", "condition": 5, "number": 1}, "before it is saved"),
        ({"operator": "bitwise_or", "number": 1}, "for another type"),
        ({"operator": "prelu", "values": {"offset": 0, "size": 4}}, "wrong size"),
    ],
)
def test_inconsistent_expression_is_refused(step, message):
    header, constants = header_of(SAVED)
    conv_of(header["regions"][0])["epilogue"].append({"kind": "combine", "swapped": False, **step})
    with pytest.raises(ValueError, match=message):
        ffi.program_module(reseal(header, constants, version=3))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda view: view["pixel_table"].update(size=5), "leaves its table"),
        (lambda view: view["pixel_table"].update(table=1), "table is too short"),
        (lambda view: view["axes"][2][0].update(pixel=1), "cannot look up"),
    ],
)
def test_an_inconsistent_table_of_pixels_is_refused(damage, message):
    header, constants = header_of((FIXTURES / "program_v3_windows.bin").read_bytes())
    damage(layer_of(header["regions"][0], "attention")["views"][0])
    with pytest.raises(ValueError, match=message):
        ffi.program_module(reseal(header, constants, version=3))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda r: fastest_mode(r, "top_k").update(size=2), "wrong size"),
        (lambda r: fastest_mode(r, "suppress", 1).update(size=3), "wrong shape"),
        (lambda r: layer_of(r, "suppress")["views"][2].update(tensor=1), "count of another type"),
        (lambda r: layer_of(r, "find")["views"][0]["axes"][0][0].update(size=1), "wrong shape"),
    ],
)
def test_an_inconsistent_selection_is_refused(damage, message):
    header, constants = header_of((FIXTURES / "program_v3_selection.bin").read_bytes())
    damage(header["regions"][0])
    with pytest.raises(ValueError, match=message):
        ffi.program_module(reseal(header, constants, version=3))


def test_region_checks_its_tensors():
    case = np.load(FIXTURES / "program_v1.npz")
    x, y = case["input"], case["expected"].astype(np.float32)
    for arrays, message in [
        ((x,), "takes 1 inputs and 1 outputs"),
        ((x.astype(np.int8), y), r"input 0 .* must be float32\[2, 3, 12, 12\], and is int8"),
        ((x, y[:1]), r"output 0 .* must be float32\[2, "),
        ((np.asfortranarray(x), y), "must be contiguous"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(SAVED, *arrays)


def test_the_fuzzer_starts_from_every_op_and_step():
    """It mostly changes numbers, so it would not find a name by itself."""
    traits = (FIXTURES.parents[1] / "src/program/traits.h").read_text()
    names = set(re.findall(r'case \w+::k\w+: +return \{"(\w+)"', traits))
    assert {"conv", "attention", "affine", "integer_combine"} <= names
    for path in FIXTURES.glob("program_*.bin"):
        ffi.program_module(path.read_bytes())
        for region in header_of(path.read_bytes())[0]["regions"]:
            names -= {layer["op"] for layer in region["layers"]}
            names -= {step["kind"] for step in steps_of(region)}
    assert not names
