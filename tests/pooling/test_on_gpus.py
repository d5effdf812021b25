"""Models that pool, on a CUDA GPU or its interpreter, and on the stand-in for Ascend."""

import pytest

from nybble import LLM
from tests.support.ascend.stand_in import strict_aten
from tests.support.marks import slow
from tests.support.pooling import TEXTS, Oracle, assert_near, embeddings, scores, unit

SMALL = {"dtype": "float16", "max_model_len": 48, "max_num_seqs": 4, "num_gpu_blocks_override": 16}
MEAN = {"pooler_config": {"pooling_type": "MEAN"}, "max_num_batched_tokens": 16}


def check_encoder(folder, weight_format, device):
    oracle = Oracle(folder, "BertForSequenceClassification", weight_format, num_labels=1)
    found = scores(LLM(folder, device=device, **SMALL), "Hello")
    assert_near(found, [oracle.logits("Hello", text)[0].sigmoid() for text in TEXTS], 0.005)


def check_newer_encoders(folder, weight_format, device):
    """A relative position bias, a window each way, and fewer KV heads than query heads."""
    both_ways = {"use_bidirectional_attention": True}
    for architecture, config in ("MPNetModel", {}), ("ModernBertModel", {}), ("Gemma3TextModel", both_ways):
        oracle = Oracle(folder / architecture, architecture, weight_format, **config)
        dtype = "bfloat16" if config else "float16"  # Gemma refuses float16.
        llm = LLM(oracle.folder, device=device, pooler_config=MEAN["pooler_config"], **SMALL | {"dtype": dtype})
        assert_near(embeddings(llm), [unit(oracle.hidden(text).mean(0)) for text in TEXTS], 0.005)


def check_decoder(folder, weight_format, device):
    oracle = Oracle(folder, "Qwen3Model", weight_format)
    found = embeddings(LLM(folder, device=device, **SMALL, **MEAN))
    assert_near(found, [unit(oracle.hidden(text).mean(0)) for text in TEXTS], 0.005)


CASES = (check_encoder, "awq"), (check_newer_encoders, "float"), (check_decoder, "float")


@pytest.mark.parametrize(("check", "weight_format"), [slow(*case) for case in CASES])
@pytest.mark.usefixtures("gpu", "one_run_under_the_interpreter")
def test_cuda_pools_as_transformers_does(tmp_path, check, weight_format):
    check(tmp_path, weight_format, "cuda")


@pytest.mark.parametrize(("check", "weight_format"), CASES)
def test_ascend_pools_as_transformers_does(npus, tmp_path, check, weight_format):
    npus()
    with strict_aten():
        check(tmp_path, weight_format, "ascend")
