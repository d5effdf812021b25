"""The routes, on real servers."""

import base64

import numpy as np
import pytest
import torch
from openai.types import CreateEmbeddingResponse

from nybble import LLM, RequestError
from tests.support.pooling import TEXTS, Oracle, assert_near, unit
from tests.support.server import serving

TEMPLATE = "{% for m in messages %}[CLS]{{ m.role }}: {{ m.content }}{% endfor %}{{ 'go' * add_generation_prompt }}"
QUERY = "What jumps?"


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    oracle = Oracle(tmp_path_factory.mktemp("embedder"), "BertModel")
    oracle.add_modules(("Pooling", {"pooling_mode_mean_tokens": True}), ("Normalize", None))
    return oracle


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return Oracle(tmp_path_factory.mktemp("classifier"), "BertForSequenceClassification", id2label={"0": "fits"})


@pytest.fixture(scope="module")
def server(oracle):
    with serving(
        oracle.folder, "--served-model-name", "tiny", "--dtype", "float32", "--chat-template", TEMPLATE
    ) as running:
        yield running
        assert "Traceback" not in running.log


def expected(oracle, texts=TEXTS, dimensions=None, **options):
    return [unit(oracle.hidden(text, **options).mean(0)[:dimensions]) for text in texts]


def column(response, name, rows="data"):
    assert response.status_code == 200, response.text
    return [row[name] for row in response.json()[rows]]


def test_the_openai_client_gets_embeddings_in_every_form(server, oracle):
    token_ids = oracle.tokenizer(TEXTS).input_ids
    with server.client() as client:
        for given, count in (TEXTS, 3), (TEXTS[0], 1), (token_ids, 3), (token_ids[0], 1):
            reply = client.embeddings.create(model="tiny", input=given)  # It asks for base64.
            assert_near([each.embedding for each in reply.data], expected(oracle)[:count])
            assert [each.index for each in reply.data] == list(range(count))
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, token_ids[:count]))
        raw = client.embeddings.with_raw_response.create(
            model="tiny", input=TEXTS, encoding_format="float", dimensions=7
        )
    reply = CreateEmbeddingResponse.model_validate_json(raw.text, strict=True)
    assert_near([each.embedding for each in reply.data], expected(oracle, dimensions=7))
    assert server.metric("request_success_total", finished_reason="stop") >= 11


@pytest.mark.parametrize(("keep", "length", "side"), [(5, 5, "right"), (-1, 66, "right"), (-1, 66, "left")])
def test_truncation_keeps_one_end_and_the_special_tokens(server, oracle, monkeypatch, keep, length, side):
    """The longer texts are not tokenized whole, and the last has few tokens where the first try looks."""
    texts = ["a", TEXTS[1] * 9, TEXTS[1] * 200, (" " * 9000).join([TEXTS[0], TEXTS[1] * 900, TEXTS[2]])]
    monkeypatch.setattr(oracle.tokenizer, "truncation_side", side)
    reply = server.post("/v1/embeddings", {"input": texts, "truncate_prompt_tokens": keep, "truncation_side": side})
    assert_near(column(reply, "embedding"), expected(oracle, texts, truncation=True, max_length=length))


def test_messages_are_embedded_with_no_reply_opened(server, oracle):
    reply = server.post("/v1/embeddings", {"messages": [{"role": "user", "content": "Hello"}]})
    assert_near(column(reply, "embedding"), expected(oracle, ["[CLS]user: Hello"], add_special_tokens=False))


def test_pooling_gives_one_vector_or_one_for_each_token(server, oracle):
    assert_near(column(server.post("/pooling", {"input": TEXTS}), "data"), expected(oracle))
    body = {"input": TEXTS[0], "task": "token_embed", "use_activation": False}
    assert_near(column(server.post("/pooling", body), "data"), [oracle.hidden(TEXTS[0])])
    packed = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
    [text] = column(server.post("/pooling", body | packed), "data")
    assert_near(np.frombuffer(base64.b64decode(text), ">f2").tolist(), oracle.hidden(TEXTS[0]).flatten(), 0.005)


@pytest.mark.parametrize(
    ("path", "names"),
    [("/score", "text_1 text_2"), ("/v1/score", "queries documents"), ("/score", "queries items")],
)
def test_an_embedder_scores_by_cosine(server, oracle, path, names):
    vectors, (first, second) = torch.stack(expected(oracle)), names.split()
    assert_near(column(server.post(path, {first: TEXTS[0], second: TEXTS}), "score"), vectors @ vectors[0])
    paired = server.post(path, {first: TEXTS, second: TEXTS[::-1]})
    assert_near(column(paired, "score"), (vectors * vectors.flip(0)).sum(1))


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_puts_the_best_first(server, oracle, path):
    best = (torch.stack(expected(oracle)) @ expected(oracle)[2]).topk(2)
    body = {"query": TEXTS[2], "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 2}
    reply = server.post(path, body)
    assert column(reply, "index", "results") == best.indices.tolist()
    assert column(reply, "document", "results") == [{"text": TEXTS[index]} for index in best.indices]
    assert_near(column(reply, "relevance_score", "results"), best.values)
    bare = server.post(path, body | {"top_n": 0, "return_documents": False}).json()["results"]
    assert [set(each) for each in bare] == [{"index", "relevance_score"}] * 3


@pytest.mark.parametrize(
    ("path", "body", "rows"),
    [
        ("/v1/embeddings", {"input": TEXTS}, "data"),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": "Hello"}]}, "data"),
        ("/pooling", {"input": "a", "task": "token_embed"}, "data"),
        ("/score", {"queries": QUERY, "documents": TEXTS}, "data"),
        ("/rerank", {"query": QUERY, "documents": TEXTS}, "results"),
    ],
)
def test_invocations_answers_as_the_route_that_fits_the_body(server, path, body, rows):
    assert server.post("/invocations", body).json()[rows] == server.post(path, body).json()[rows]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/classify", {"input": "a"}, "gives embeddings, and cannot classify"),
        ("/v1/completions", {"prompt": "a"}, "cannot generate"),
        ("/v1/chat/completions", {"messages": [{"role": "user"}]}, "cannot generate"),  # Though it cannot be rendered.
        ("/invocations", {"prompt": "a"}, "cannot generate"),
        ("/v1/embeddings", {}, "`input` is required"),
        ("/v1/embeddings", {"input": []}, "Invalid `input`"),
        ("/v1/embeddings", {"input": [[]]}, "`input` is empty"),
        ("/v1/embeddings", {"input": ["a", 5]}, "not a mixture"),
        ("/v1/embeddings", {"input": [384]}, "token id 384"),
        ("/v1/embeddings", {"input": "a", "messages": []}, "not both"),
        (
            "/v1/embeddings",
            {"input": ["a", "a " * 65]},
            "maximum context length is 66 tokens, but `input[1]` comes to at least 67",
        ),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 67}, "from 1 to the maximum context length of 66"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "no room beside the special tokens"),
        ("/v1/embeddings", {"input": "a", "dimensions": 129}, "have only 128"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "Invalid `encoding_format`"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "query"}, "no prompt 'query'"),
        ("/v1/embeddings", {"input": "a", "task": "token_embed"}, "this call is to embed"),
        ("/v1/embeddings", {"input": "a", "stream": True}, "`stream` is not supported"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "the limit is 2,048"),
        ("/v1/embeddings", {"input": ["a" * 2**21, "a" * 2**21, "a"]}, "the limit is 4,194,304"),
        ("/v1/embeddings", {"input": [5] * (2**20 + 1)}, "the limit is 1,048,576 tokens"),
        ("/pooling", {"input": "a", "task": "score"}, "takes pairs of texts"),
        ("/pooling", {"input": [[5] * 66] * 1000, "task": "token_embed"}, "over 8,388,608 values"),
        ("/score", {"text_1": "a", "documents": "b"}, "exactly one of these pairs"),
        ("/score", {"text_1": ["a", "b"], "text_2": TEXTS}, "one for each of the 3"),
        ("/rerank", {"query": "a", "documents": [{"title": "b"}]}, "Invalid `documents[0]`"),
        ("/v2/rerank", {"query": "a", "documents": ["b"], "max_tokens_per_doc": 5}, "`max_tokens_per_doc`"),
        ("/rerank", {"query": "a " * 65, "documents": ["b"]}, "but `query` comes to"),
        ("/score", {"text_1": "a", "text_2": "b", "add_special_tokens": False}, "`add_special_tokens` is not"),
    ],
)
def test_a_mistake_is_a_400_that_names_it(server, path, body, message):
    reply = server.post(path, body)
    assert reply.status_code == 400
    assert message in reply.json()["error"]["message"]


@pytest.mark.slow
def test_a_cross_encoder_reranks_and_classifies_but_does_not_embed(classifier):
    with serving(classifier.folder) as server:
        best = torch.cat([classifier.logits(QUERY, text) for text in TEXTS]).sigmoid().topk(3)
        reply = server.post("/v1/rerank", {"query": QUERY, "documents": TEXTS})
        assert column(reply, "index", "results") == best.indices.tolist()
        assert_near(column(reply, "relevance_score", "results"), best.values)
        assert reply.json()["usage"]["total_tokens"] == sum(
            map(len, classifier.tokenizer([QUERY] * 3, TEXTS).input_ids)
        )
        reply = server.post("/classify", {"input": TEXTS})
        assert_near(column(reply, "probs"), [classifier.logits(text).sigmoid() for text in TEXTS])
        assert (column(reply, "label"), column(reply, "num_classes")) == (["fits"] * 3, [1] * 3)
        assert server.post("/invocations", {"input": TEXTS}).json()["data"] == reply.json()["data"]
        refusal = server.post("/v1/embeddings", {"input": "a"})
        assert refusal.status_code == 400
        assert "is a classifier, and cannot give embeddings" in refusal.text


def test_a_pair_that_is_too_long_is_not_blamed_on_its_document_alone(classifier):
    with pytest.raises(RequestError, match=r"`data_2\[0\]` with its query comes to"):
        LLM(classifier.folder).score("a " * 65, ["a", "b"])


@pytest.mark.parametrize(
    ("architecture", "ask", "message"),
    [
        ("LlamaForCausalLM", lambda llm: llm.embed("a"), "generates text, and cannot give embeddings.*--convert embed"),
        ("LlamaForCausalLM", lambda llm: llm.score("a", "b"), "cannot score or rerank"),
        ("BertForSequenceClassification", lambda llm: llm.score("a", "b"), "has 2 classes, and cannot score"),
        ("BertModel", lambda llm: llm.score("a", [[5]]), "Invalid `data_2"),
    ],
)
def test_the_library_refuses_alike(tmp_path, architecture, ask, message):
    Oracle(tmp_path, architecture)
    with pytest.raises(RequestError, match=message):
        ask(LLM(tmp_path))
