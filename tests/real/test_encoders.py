"""Real embedders and a real cross-encoder, by their hub names, against transformers."""

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.embeddings import Transformers, paragraphs
from nybble import LLM
from tests.support.hub import CROSS_ENCODER, MINILM, MODERNBERT, MPNET, downloaded
from tests.support.pooling import assert_near, embeddings, scores, unit

pytestmark = pytest.mark.slow


def test_minilm_embeds_as_transformers_does():
    texts = [*paragraphs()[:22], "", "Naïve café, 你好 [SEP] 🙂", " ".join(paragraphs())]
    expected = torch.from_numpy(Transformers(downloaded(MINILM)).embed(texts))
    assert_near(embeddings(LLM(MINILM, dtype="float32"), texts, truncate_prompt_tokens=-1), expected, 0.001)
    found = torch.as_tensor(embeddings(LLM(MINILM), texts, truncate_prompt_tokens=-1))
    assert torch.cosine_similarity(found, expected).min() > 0.999


@pytest.mark.parametrize("name", [MPNET, MODERNBERT])
def test_an_encoder_gives_the_mean_vectors_of_transformers(name):
    """The last text is longer than ModernBERT's window, and than the distances that MPNet tells apart."""
    folder, texts = downloaded(name), [paragraphs()[0], "Naïve café, 你好 🙂", " ".join(paragraphs())[:1300]]
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in texts]
    assert len(states[-1]) > 200
    assert_near(embeddings(LLM(name, dtype="float32", max_model_len=384), texts), [unit(x.mean(0)) for x in states])


def test_minilm_scores_as_transformers_does():
    folder, query, texts = downloaded(CROSS_ENCODER), "How do I catch an exception?", [*paragraphs()[::4], "try " * 600]
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    expected = [model(**tokenizer(query, text, truncation=True, return_tensors="pt")).logits[0, 0] for text in texts]
    assert_near(scores(LLM(CROSS_ENCODER, dtype="float32"), query, texts, truncate_prompt_tokens=-1), expected, 0.001)
