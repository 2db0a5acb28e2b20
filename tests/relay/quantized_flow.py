"""Compares a graph from `relay.quantize` with what stock TVM makes of it for llvm."""

import building
import numpy as np
from tvm import relay

import tvm_cudnn_int8 as ci8
from tvm_cudnn_int8.relay.expressions import substitute


def _casts(mod, source, result):
    found = []
    relay.analysis.post_order_visit(mod["main"].body, found.append)
    return [
        call
        for call in found
        if isinstance(call, relay.Call)
        and call.op.name == "cast"
        and (call.args[0].checked_type.dtype, call.checked_type.dtype) == (source, result)
    ]


def _ends(mod):
    """The int8 body's input, once for each consumer, and its output."""
    (leaving,) = _casts(mod, "int8", "float32")
    return _casts(mod, "float32", "int8"), leaving.args[0]


def int8_body(mod):
    entries, last = _ends(mod)
    entry = relay.var("entry", entries[0].checked_type)
    return building.module_of(substitute(last, dict.fromkeys(entries, entry)))


def stock_results(mod, deviation=1):
    entries, last = _ends(mod)
    image = (
        building.random(mod["main"].params[0].checked_type.concrete_shape, "float32") * deviation
    )
    tapped = building.module_of(entries[0], last, mod["main"].body)
    stock = building.build_stock(tapped)
    entry, body, probabilities = building.run(stock, {"input": image})
    assert len(np.unique(body)) > 20, "so dull a result would hide mistakes"
    other = building.run(stock, {"input": image / 4})[2]
    assert np.abs(other - probabilities).max() > probabilities.max() / 10, "it ignores its input"
    return {"input": image, "entry": entry, "body": body, "probabilities": probabilities}


def assert_offloaded(lib, fusion, convolutions):
    report = ci8.relay.report(lib)
    assert report.convs_total == report.convs_offloaded == convolutions
    if fusion:
        building.assert_one_region(lib)
    else:
        assert not any(map(building.is_region, building.kernels_of(lib)))
        assert building.strategy_calls(lib, "conv2d") == convolutions


def assert_body_is_identical(mod, stock, device, fusion, convolutions):
    lib = building.build(int8_body(mod), device, fusion)
    assert_offloaded(lib, fusion, convolutions - 1)
    actual = building.run(lib, {"entry": stock["entry"]}, device)
    np.testing.assert_array_equal(actual, stock["body"])


def assert_same_class(lib, stock, device):
    actual = building.run(lib, {"input": stock["input"]}, device)
    assert actual.argmax() == stock["probabilities"].argmax()
    return actual
