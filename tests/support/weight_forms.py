"""Random weights in the form of each checkpoint format that has more than scales and zero points."""

import math

import torch

from nybble.core.specs import E2M1, WeightSpec
from nybble.core.weights import IntegerWeight

IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
UNEVEN = tuple(torch.linspace(-2, 2, 16).sinh().div(4).tolist())  # Like NF4's, these are no multiples of one step.
K_QUANT = {"scale_type": "int8", "zero_point": 0}
WHOLE_ROW = -1
FORMS = {
    "q4_0": {"element": "int4", "group_size": 32, "zero_point": 8, "scale_type": "float16"},
    "q5_0": {"element": "int5", "group_size": 32, "zero_point": 16, "scale_type": "float16"},
    "q8_0": {"element": "int8", "group_size": 32, "zero_point": 128, "scale_type": "float16"},
    "q4_1": {"element": "int4", "group_size": 32, "zero_point": 0, "scale_type": "float16", "has_offsets": True},
    "q5_1": {"element": "int5", "group_size": 32, "zero_point": 0, "scale_type": "float16", "has_offsets": True},
    "q2_k": K_QUANT | {"element": "int2", "group_size": 16, "super_groups": 16, "has_offsets": True},
    "q3_k": K_QUANT | {"element": "int3", "group_size": 16, "super_groups": 16, "zero_point": 4},
    "q4_k": K_QUANT | {"element": "int4", "group_size": 32, "super_groups": 8, "has_offsets": True},
    "q5_k": K_QUANT | {"element": "int5", "group_size": 32, "super_groups": 8, "has_offsets": True},
    "q6_k": K_QUANT | {"element": "int6", "group_size": 16, "super_groups": 16, "zero_point": 32},
    "iq4_xs": K_QUANT | {"element": "int4", "group_size": 32, "super_groups": 8, "table": IQ4},
    "iq4_nl": {"element": "int4", "group_size": 32, "zero_point": 0, "scale_type": "float16", "table": IQ4},
    "mxfp4": {"element": "int4", "group_size": 32, "zero_point": 0, "scale_type": "bfloat16", "table": E2M1},
    "nvfp4": {"element": "int4", "group_size": 16, "zero_point": 0, "scale_type": "float16", "table": E2M1}
    | {"super_groups": WHOLE_ROW},
    "nf4": {"element": "int4", "group_size": 64, "zero_point": 0, "table": UNEVEN},
    "gptq2": {"element": "int2", "group_size": 64},
    "gptq3": {"element": "int3", "group_size": 128},
    "w8a8": {"element": "int8", "group_size": WHOLE_ROW, "zero_point": 128},
}


def form_spec(form, inputs, outputs):
    fields = dict(FORMS[form])
    if fields["group_size"] == WHOLE_ROW:
        fields["group_size"] = inputs
    if fields.get("super_groups") == WHOLE_ROW:
        fields["super_groups"] = math.ceil(inputs / fields["group_size"])
    return WeightSpec(inputs=inputs, outputs=outputs, **fields)


def random_form(form, inputs, outputs, seed=0):
    """A weight with values of about 1 / sqrt(inputs), and the matrix that it stands for, worked out apart from it."""
    spec, generator = form_spec(form, inputs, outputs), torch.Generator().manual_seed(seed)
    groups, group_of = math.ceil(inputs / spec.group_size), torch.arange(inputs) // spec.group_size
    codes = torch.randint(2**spec.bits, (inputs, outputs), generator=generator, dtype=torch.uint8)
    values = torch.tensor(spec.table or range(2**spec.bits), dtype=torch.float32)
    step = 1 / (values.std() * math.sqrt(inputs))

    def factors(size, lowest):
        """Each group's, those of any super-blocks, and each input's product of the two."""
        own, supers = torch.rand(groups, outputs, generator=generator) * (1 - lowest) + lowest, None
        if spec.super_groups:
            supers = torch.rand(math.ceil(groups / spec.super_groups), outputs, generator=generator) + 0.5
            largest = {"q6_k": 127, "q2_k": 15, "q3_k": 31, "iq4_xs": 31}.get(form, 63)
            own, supers = (own * largest).round(), (supers * size / largest).half().float()
        own = (own if spec.super_groups else own * size).to(getattr(torch, spec.scale_type))
        own = own.half().float() if spec.zero_point is None else own  # GPTQ's are float16 on disk.
        return own, supers, own.float()[group_of] * (1 if supers is None else supers[group_of // spec.super_groups])

    scales, super_scales, factor = factors(step, 0 if spec.has_offsets or form == "nvfp4" else -1)
    offsets, super_offsets, shift = factors(-step * values.mean(), 0) if spec.has_offsets else (None, None, 0)
    zeros = spec.zero_point
    if zeros is None:
        zeros = torch.randint(2**spec.bits, (groups, outputs), generator=generator, dtype=torch.uint8)
    weight = IntegerWeight(
        bits=spec.bits,
        codes=codes,
        scales=scales,
        zeros=zeros,
        group_size=spec.group_size,
        table=spec.table,
        offsets=offsets,
        super_groups=spec.super_groups,
        super_scales=super_scales,
        super_offsets=super_offsets,
    )
    return weight, ((values[codes.long()] - (zeros if isinstance(zeros, int) else zeros[group_of])) * factor + shift).T
