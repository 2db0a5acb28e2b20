"""ONNX's own node tests: each is right, or is listed here and refused in one line."""

import re

import pytest

import tvm_cudnn_int8 as ci8
from support.node_cases import node_cases, side_by_side

# Some of the cases quantize weights in ways that the engine runs in float.
pytestmark = pytest.mark.filterwarnings("ignore::tvm_cudnn_int8.DeclinedWarning")

AS_INPUT = "[^/]*"  # and not its twin with constants
# For each cause that a message gives, patterns for the names of the cases.
REFUSED = {
    # Types that we do not run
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
    "empty optional": ["if_opt"],
    # What no exporter writes for inference
    "must be constant": [
        rf"(affine_grid|col2im|cumprod|cumsum|training_dropout){AS_INPUT}",
        rf"reduce_(?!(max|min|prod)_default_axes){AS_INPUT}",
        rf"resize_{AS_INPUT}(antialias|crop_and_resize|not_larger|not_smaller){AS_INPUT}",
        r"(constant_pad|constant_pad_negative|negative_pad)_axes|split_to_sequence_[12]",
    ],
    "training mode": [
        r"batchnorm_.*_training_mode.*",
        r"training_dropout(?!_zero_ratio).*/constants",
    ],
    "its mode is max": ["roialign_mode_max.*"],
    # Ops that we do not import
    "the op is not supported": [
        r"(adagrad|adam|(nesterov_)?momentum|bernoulli|ai_onnx_ml_(?!label_encoder)).*",
        r"(bitcast|dequantizepacked|det|dft|stft|melweightmatrix|image_decoder).*",
        r"(loop11|scan|tensorscatter|tfidfvectorizer).*",
    ],
    "its definition has control flow": [r"(linear_attention|logcumsumexp|pack|unpack)_.*"],
}
# One for each way in which TVM's own importer is wrong.
SAMPLE = [
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "attention_4d_causal_fp16",
    "attention_4d_causal_nonpad_negative_offset_structural_empty",
    "bitshift_right_int32_shift_ge_width",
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
    "rotary_embedding/constants",
    "spacetodepth_crd_mode_example",
    "upsample_nearest/constants",
    *("batchnorm_example_training_mode", "cast_FLOAT_to_INT4", "roialign_mode_max"),
]
SHARDS = 8


def cause_of_refusal(name):
    causes = (cause for cause, names in REFUSED.items() if re.fullmatch("|".join(names), name))
    return next(causes, None)


def check(name, device="cpu"):
    case, cause = node_cases()[name], cause_of_refusal(name)
    if cause is None:
        case.check(ci8.compile(case.model, device=device))
        return
    with pytest.raises(ValueError, match=rf"\A.*\b(node|input) '.+'.*{cause}.*\Z"):
        ci8.compile(case.model, device=device)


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
@pytest.mark.filterwarnings("ignore:TVM has no CUDA kernel")
@pytest.mark.parametrize("shard", range(SHARDS))
def test_every_accepted_case_compiles_for_cuda(shard):
    accepted = {name: case for name, case in node_cases().items() if not cause_of_refusal(name)}
    for model in list(side_by_side(accepted))[shard::SHARDS]:
        ci8.compile(model)
