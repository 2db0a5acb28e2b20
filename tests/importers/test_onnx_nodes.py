"""ONNX's own node tests: each is right, or is listed here and refused in one line."""

import re
import warnings
from itertools import filterfalse

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tvm_cudnn_int8 as ci8
from support.node_cases import node_cases, opsets_of, side_by_side

pytest.importorskip("onnx", "1.24", reason="older releases have other cases and other results")

# Some of the cases quantize weights in ways that the engine runs in float.
pytestmark = pytest.mark.filterwarnings(
    "ignore::tvm_cudnn_int8.DeclinedWarning",
    "ignore:TVM has no CUDA kernel",
)

# For each cause that a message gives, patterns for the names of the cases.
TYPES_THAT_WE_DO_NOT_RUN = {
    r"(float[48]_\w+|int[24]), which is not supported": [
        r"cast(like)?_.*(FLOAT[48]|INT[24]).*",
        r"(de)?quantizelinear_(e4m3fn|e5m2|float4e2m1|u?int[24]).*",
    ],
    "is string": [
        r"(equal_string|regex_full_match|string_|strnormalizer).*",
        r".*label_encoder.*",
    ],
    "is not a tensor": [
        r"identity_(opt|sequence)|loop\d+_seq.*|sequence_(insert|map).*",
        r"optional_get_element_(optional_)?sequence|optional_get_element_optional_tensor",
        r"optional_has_element_(tensor|optional|empty_optional)_input",
    ],
    r"its result is (optional|seq)\(": ["if_opt|split_to_sequence_[12]"],
}
WHAT_NO_EXPORTER_WRITES_FOR_INFERENCE = {
    "training mode": [
        r"batchnorm_.*_training_mode.*",
        r"training_dropout(?!_zero_ratio.*/constants).*",
    ],
    "onnxruntime cannot run it either": [
        r"(adagrad|adam|(nesterov_)?momentum).*",
        r"(bitcast_bool_to_uint8|dequantizepacked|image_decoder|logcumsumexp).*",
    ],
}
REFUSED = TYPES_THAT_WE_DO_NOT_RUN | WHAT_NO_EXPORTER_WRITES_FOR_INFERENCE
AS_INPUT = "[^/]*"  # and not its twin with constants
# All the others must be converted.
IN_ONNXRUNTIME = [
    rf"(affine_grid|col2im|cumprod|cumsum|reduce_){AS_INPUT}",
    rf"resize_{AS_INPUT}(antialias|crop_and_resize|not_larger|not_smaller){AS_INPUT}",
    r"(constant_pad|constant_pad_negative|negative_pad)_axes",
    r"(ai_onnx_ml_|bernoulli|bitcast|det|dft|stft|melweightmatrix).*",
    r"(loop11|scan|tensorscatter|tfidfvectorizer|linear_attention_|pack_|unpack_).*",
]
# One for each way in which TVM's own importer is wrong.
SAMPLE = [
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "attention_4d_causal_fp16",
    "attention_4d_causal_nonpad_negative_offset_structural_empty",
    "bitshift_right_int32_shift_ge_width",
    "causal_conv_with_state_dilated_d2_l0_k3/constants",
    "constant_pad_negative_pads/constants",
    "dropout_default_mask",
    "dynamicquantizelinear_zero_input",
    "expand_dim_changed",
    "gemm_linear_empty_features_bias/constants",
    "instancenorm_float16_large_values/constants",
    "isinf_positive",
    "layer_normalization_4d_axis0/constants",
    "logsoftmax_small_log_probability_float32_axis_1",
    "maxpool_with_argmax_2d_precomputed_strides",
    "maxunpool_export_with_output_shape/constants",
    "mod_float_edge_cases_fmod_0_float32",
    "mvn_zero_variance",
    "qlinearmatmul_3D_uint8_float16/constants",
    "reduce_max_empty_set/constants",
    "reshape_allowzero_reordered/constants",
    "roialign_mode_max",
    "rotary_embedding/constants",
    "spacetodepth_crd_mode_example",
    "upsample_nearest/constants",
    *("batchnorm_example_training_mode", "cast_FLOAT_to_INT4"),
    # And some that onnxruntime runs for us.
    *("bernoulli", "dft_inverse", "loop11", "pack_3bit", "scan9_sum", "stft"),
    "reduce_max_empty_set_bool",
]
SHARDS = 64


def cause_of_refusal(name):
    causes = (cause for cause, names in REFUSED.items() if re.fullmatch("|".join(names), name))
    return next(causes, None)


def check(name, device="cpu"):
    case, cause = node_cases()[name], cause_of_refusal(name)
    if cause is not None:
        with pytest.raises(ValueError, match=rf"\A.*\b(node|input) '.+'.*{cause}.*\Z"):
            ci8.compile(case.model, device=device)
        return
    with warnings.catch_warnings():
        is_listed = re.fullmatch("|".join(IN_ONNXRUNTIME), name)
        warnings.filterwarnings("ignore" if is_listed else "error", ".*onnxruntime runs")
        model = ci8.compile(case.model, device=device)
    if name.startswith("bernoulli"):  # it expects one draw of numpy's
        certain = case.inputs[0].round()
        drawn = certain.astype(case.outputs[0].dtype)
        case._replace(inputs=[certain], outputs=[drawn]).check(model)
    elif name.startswith("dft_inverse"):  # it expects numpy's float32 roundings, in place of zeros
        exact = np.fft.ifft(case.inputs[0].astype("f8") @ [1, 1j], axis=1)
        case._replace(outputs=[np.stack([exact.real, exact.imag], -1).astype("f4")]).check(model)
    elif name.startswith("attention_4d_gqa_with_past_and_present_fp16"):
        # What it expects is further from a float64 evaluation than its own tolerance.
        whole = node_cases()[name.removesuffix("/constants")]
        names = [value.name for value in whole.model.graph.input]
        wide = {name: array.astype("f8") for name, array in zip(names, whole.inputs, strict=True)}
        exact = ReferenceEvaluator(whole.model).run(None, wide)
        case._replace(outputs=[array.astype("f2") for array in exact]).check(model)
    else:
        case.check(model)


def failures(names, device):
    found = {}
    for name in names:
        try:
            check(name, device)
        except (Exception, pytest.fail.Exception) as error:
            found[name] = " ".join(str(error).split())[:200]
    return found


@pytest.mark.parametrize("name", SAMPLE)
def test_sample(name, device):
    check(name, device)


def test_a_wrong_answer_fails_the_check():
    cases = node_cases()
    with pytest.raises(AssertionError):
        cases["isinf_positive"].check(ci8.compile(cases["isinf_negative"].model, device="cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_case_is_right_or_refused(shard):
    assert failures(list(node_cases())[shard::SHARDS], "cpu") == {}


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_accepted_case_compiles_for_cuda(shard):
    cases = node_cases()
    # Neighbours in one opset share a model.
    accepted = sorted(filterfalse(cause_of_refusal, cases), key=lambda name: opsets_of(cases[name]))
    names = np.array_split(accepted, SHARDS)[shard].tolist()
    for model in side_by_side({name: cases[name] for name in names}):
        ci8.compile(model)
