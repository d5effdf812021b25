"""Matrix products, with plain or quantized weights."""

from itertools import accumulate, pairwise

import torch

from tests.support.ascend.stand_in import rules
from tests.support.ascend.stand_in.rules import FLOATS, HALVES, require

LONGEST_AXIS = 65535


def npu_weight_quant_batchmatmul(x, weight, antiquant_scale, antiquant_offset, bias, antiquant_group_size):
    require(
        antiquant_offset is None or antiquant_offset.dtype != torch.int32,
        "antiquant_offset",
        "int32 selects a mode for int8 weights with int64 scales; pass unpacked offsets in the type of x",
    )
    rules.dtype("x", x, *HALVES)
    rules.rank("x", x, 2)
    rules.not_empty("x", x)
    rules.contiguous_or_transposed("x", x)
    rules.within("x", "M", len(x), 1, 2**31 - 1 if x.is_contiguous() else LONGEST_AXIS)
    rules.dtype("weight", weight, torch.int32, torch.int8)
    rules.rank("weight", weight, 2)
    depth, width = _weight_sizes(x, weight)
    rules.within("weight", "K", depth, 1, LONGEST_AXIS)
    rules.within("weight", "N", width, 1, LONGEST_AXIS)

    if antiquant_group_size:
        rules.multiple("antiquant_group_size", "a group", antiquant_group_size, 32)
        rules.within("antiquant_group_size", "a group", antiquant_group_size, 32, depth - 1)
        shapes = [(-(-depth // antiquant_group_size), width)]
    else:
        shapes = [(1, width), (width,), (1, 1), (1,)]
    rules.dtype("antiquant_scale", antiquant_scale, x.dtype)
    rules.shape("antiquant_scale", antiquant_scale, *shapes)
    rules.contiguous_or_transposed("antiquant_scale", antiquant_scale)
    if antiquant_offset is not None:
        rules.dtype("antiquant_offset", antiquant_offset, x.dtype)
        rules.shape("antiquant_offset", antiquant_offset, antiquant_scale.shape)
        rules.contiguous_or_transposed("antiquant_offset", antiquant_offset)
    if bias is not None:
        _check_bias(bias, x, (width,), (1, width))

    def compute():
        product = x.float() @ _dequantize(weight, antiquant_scale, antiquant_offset, antiquant_group_size or depth)
        return (product if bias is None else product + bias).to(x.dtype)

    return compute


def npu_dynamic_quant(input):
    rules.dtype("input", input, *HALVES)
    require(input.dim() > 1, "input", "rank must be above 1")
    rules.not_empty("input", input)

    def compute():
        scale = input.float().abs().amax(-1) / 127
        return (input / scale[..., None]).round().nan_to_num().to(torch.int8), scale

    return compute


def npu_quant_matmul(x1, x2, scale, pertoken_scale, bias, output_dtype):
    """Only W8A8 with a scale for each token, and a float bias."""
    for name, operand in ("x1", x1), ("x2", x2):
        rules.dtype(name, operand, torch.int8)
        rules.rank(name, operand, 2)
        rules.not_empty(name, operand)
        rules.within(name, "the last axis", operand.shape[1], 1, LONGEST_AXIS)
    _, width = _weight_sizes(x1, x2)
    result_type = _result_type(output_dtype)
    rules.dtype("scale", scale, torch.float32, *[torch.bfloat16] * (result_type == torch.bfloat16))
    rules.shape("scale", scale, (width,), (1,))
    _check_token_scales("pertoken_scale", pertoken_scale, x1)
    if bias is not None:
        rules.dtype("bias", bias, torch.float32, result_type)
        rules.shape("bias", bias, (width,), (1, width))

    def compute():
        product = x1.float() @ x2.float() * scale * pertoken_scale[:, None]
        return (product if bias is None else product + bias).to(result_type)

    return compute


def npu_grouped_matmul(
    x,
    weight,
    bias,
    scale,
    antiquant_scale,
    antiquant_offset,
    per_token_scale,
    group_list,
    split_item,
    group_type,
    group_list_type,
    output_dtype,
):
    rules.one_of("group_type", group_type, (0,))
    rules.one_of("split_item", split_item, (2, 3))
    rules.one_of("group_list_type", group_list_type, (0, 1))
    x, weight, bias = _only("x", x), _only("weight", weight), _only("bias", bias)
    channel_scales, token_scales = _only("scale", scale), _only("per_token_scale", per_token_scale)
    scale, offset = _only("antiquant_scale", antiquant_scale), _only("antiquant_offset", antiquant_offset)
    rules.dtype("x", x, *FLOATS, torch.int8)
    rules.rank("x", x, 2)
    rules.contiguous("x", x)
    rules.dtype("weight", weight, x.dtype, torch.int32, torch.int8)
    rules.rank("weight", weight, 3)
    experts = len(weight)
    depth, width = _weight_sizes(x, weight)
    rules.within("x", "the last axis", depth, 1, LONGEST_AXIS)
    rules.within("weight", "the last axis", width if weight.is_contiguous() else depth, 1, LONGEST_AXIS)

    require(group_list is not None, "group_list", "must be given")
    rules.dtype("group_list", group_list, torch.int64)
    rules.shape("group_list", group_list, (experts,))
    # The newest page allows a single group, but the wheel does not.
    rules.within("group_list", "the number of groups", experts, 2, 1024)
    if bias is not None:
        _check_bias(bias, x, (experts, width))  # The wheel says rank 1, which can only mean lists of weights.
    if x.dtype == torch.int8:
        result_type = _result_type(output_dtype)
        rules.dtype("weight", weight, torch.int8)
        require(bias is None, "bias", "the stand-in implements none with int8 activations")
        require(channel_scales is not None, "scale", "must be given with int8 activations")
        rules.dtype("scale", channel_scales, torch.float32 if result_type == torch.float16 else torch.bfloat16)
        rules.shape("scale", channel_scales, (experts, width))  # The wheel says rank 1, as for the bias.
        _check_token_scales("per_token_scale", token_scales, x)
    else:
        result_type = x.dtype
        require(channel_scales is None and token_scales is None, "scale", "is only for int8 activations")
        require(output_dtype is None, "output_dtype", "the stand-in implements it only for int8 activations")
    if weight.dtype == x.dtype:
        require(scale is None, "antiquant_scale", "is only for quantized weights with float activations")
        require(offset is None, "antiquant_offset", "is only for quantized weights with float activations")
    else:
        _check_expert_scales(x, weight, scale, offset, width)

    def compute():
        ends = list(accumulate(group_list.tolist())) if group_list_type else group_list.tolist()
        spans = list(pairwise([0, *ends]))
        require(all(start <= end for start, end in spans), "group_list", "no group may have a negative size")
        # vllm-ascend leaves out the rows of other ranks' experts, which the wheel's text forbids.
        require(ends[-1] == len(x), "group_list", f"must cover the {len(x)} rows of x, not {ends[-1]}")
        result = x.new_empty(len(x), width, dtype=result_type)
        for expert, (start, end) in enumerate(spans):
            if start == end:
                continue
            if scale is None:
                matrix = weight[expert].float()
            else:
                group = depth // scale.shape[1] if scale.dim() == 3 else depth
                matrix = _dequantize(weight[expert], scale[expert], offset[expert], group)
            product = x[start:end].float() @ matrix
            if token_scales is not None:
                product *= channel_scales[expert] * token_scales[start:end, None]
            result[start:end] = product if bias is None else product + bias[expert]
        return [result]

    return compute


def _result_type(output_dtype):
    """The schemas pass a type as PyTorch's number for it."""
    result_type = {5: torch.float16, 15: torch.bfloat16}.get(output_dtype, output_dtype)
    rules.one_of("output_dtype", result_type, HALVES)
    return result_type


def _check_token_scales(argument, scales, x):
    require(scales is not None, argument, "the stand-in implements int8 activations only with it")
    rules.dtype(argument, scales, torch.float32)
    rules.shape(argument, scales, (len(x),))


def _only(argument, tensors):
    if tensors is None:
        return None
    require(len(tensors) == 1, argument, "the stand-in implements only lists of one tensor")
    return tensors[0]


def _weight_sizes(x, weight):
    """K and N, with the weight's layout checked."""
    depth, width = weight.shape[-2:]
    if weight.dtype == torch.int32:
        # A transposed int4 weight is packed along K.
        require(weight.is_contiguous(), "weight", "the stand-in implements int4 only when it is contiguous")
        width *= 8
    rules.contiguous_or_transposed("weight", weight)
    require(depth == x.shape[1], "weight", f"K must be that of x, {x.shape[1]}, not {depth}")
    return depth, width


def _check_bias(bias, x, *shapes):
    rules.dtype("bias", bias, torch.float16 if x.dtype == torch.float16 else torch.float32)
    rules.shape("bias", bias, *shapes)
    rules.contiguous("bias", bias)


def _check_expert_scales(x, weight, scale, offset, width):
    rules.dtype("x", x, *HALVES)
    require(scale is not None, "antiquant_scale", "must be given with quantized weights")
    # The schema makes it optional, but the A2's table of types has no case without it.
    require(offset is not None, "antiquant_offset", "must be given with quantized weights, as zeros if symmetric")
    rules.dtype("antiquant_scale", scale, x.dtype)
    rules.rank("antiquant_scale", scale, 2, 3)
    if scale.dim() == 2:
        rules.shape("antiquant_scale", scale, (len(weight), width))
    else:
        groups = scale.shape[1]
        require(weight.dtype == torch.int32, "antiquant_scale", "int8 weights take one scale a channel, [E, N]")
        rules.shape("antiquant_scale", scale, (len(weight), groups, width))
        require(groups and x.shape[1] % groups == 0, "antiquant_scale", "the number of groups must divide K")
    rules.dtype("antiquant_offset", offset, x.dtype)
    rules.shape("antiquant_offset", offset, scale.shape)


def _dequantize(weight, scale, offset, group):
    """`(weight + offset) * scale` in float32. The last group may be short."""
    if weight.dtype == torch.int32:
        # The arithmetic shift back down extends each nibble's sign.
        weight = ((weight[..., None] << torch.arange(28, -1, -4, dtype=torch.int32)) >> 28).flatten(1)
    depth, width = weight.shape
    groups = -(-depth // group)
    matrix = weight.new_zeros(groups * group, width, dtype=torch.float32)
    matrix[:depth] = weight
    grouped = matrix.view(groups, group, width)
    if offset is not None:
        grouped += offset.float().reshape(groups, 1, -1)
    grouped *= scale.float().reshape(groups, 1, -1)
    return matrix[:depth]
