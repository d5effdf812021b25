"""Qwen3-Reranker, a language model that scores by its logits for yes and no, against the recipe on its card."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from nybble import LLM, PoolingParams, RequestError, StartupError
from nybble.checkpoint.gguf.header import Header
from nybble.checkpoint.gguf.tokenizer import tokenizer_files
from nybble.frontend.score_template import ScoreTemplate
from nybble.frontend.tokenizer import load_tokenizer
from tests.gguf.test_tokenizer import byte_level
from tests.support.checkpoints import write_tiny
from tests.support.pooling import TEXTS, assert_near, scores, write_json
from tests.support.server import serving

PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
USUAL = "Given a web search query, retrieve relevant passages that answer the query"
QUERY, NO, YES = "What jumps?", "n", "y"
OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": [NO, YES],
    "is_original_qwen3_reranker": True,
}


def opening(instruction=USUAL):
    return f"{PREFIX}<Instruct>: {instruction}\n<Query>: {QUERY}\n"


class Card:
    def __init__(self, folder, *, tied):
        self.folder = folder
        self.model = write_tiny(folder, "qwen3", tie_word_embeddings=tied, max_position_embeddings=512)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.no, self.yes = self.tokenizer.convert_tokens_to_ids([NO, YES])

    def probability(self, *parts):
        ids = [id for part in parts for id in self.tokenizer.encode(part)]
        return self.model(torch.tensor([ids])).logits[0, -1, [self.no, self.yes]].softmax(0)[1]

    def scores(self, instruction=USUAL):
        return torch.stack(
            [
                self.probability(PREFIX, f"{opening(instruction)[len(PREFIX) :]}<Document>: {text}", SUFFIX)
                for text in TEXTS
            ]
        )


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    return Card(tmp_path_factory.mktemp("reranker"), tied=True)


def template(instruction):
    query, document = (f"{{{{ {content_of(role)} }}}}" for role in ("query", "document"))
    return f"{PREFIX}<Instruct>: {{{{ {instruction} }}}}\n<Query>: {query}\n<Document>: {document}{SUFFIX}\n"


def content_of(role):
    return f'messages | selectattr("role", "eq", "{role}") | map(attribute="content") | first'


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """With the files of sentence-transformers, which the first releases lacked."""
    folder = tmp_path_factory.mktemp("published")
    card = Card(folder, tied=False)
    package = "sentence_transformers.cross_encoder.modules"
    modules = [{"type": f"{package}.Transformer"}, {"type": f"{package}.LogitScore", "path": "1_LogitScore"}]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_LogitScore" / "config.json", {"true_token_id": card.yes, "false_token_id": card.no})
    write_json(folder / "sentence_bert_config.json", {"modality_config": {"text": {}, "message": {}}})
    own = {"prompts": {"query": "Find it"}, "default_prompt_name": "query", "activation_fn": "torch.nn.Identity"}
    write_json(folder / "config_sentence_transformers.json", own)
    (folder / "chat_template.jinja").write_text(template(content_of("system")))
    return card


def test_vllms_command_takes_plain_texts_an_instruction_or_texts_with_the_prompt(card):
    llm = LLM(card.folder, dtype="float32", hf_overrides=OVERRIDES)
    assert card.scores().std() > 1e-3
    assert_near(scores(llm, QUERY), card.scores())
    assert_near(scores(llm, QUERY, pooling_params=PoolingParams(instruction="Find foxes")), card.scores("Find foxes"))
    assert_near(scores(llm, opening(), [f"<Document>: {text}{SUFFIX}" for text in TEXTS]), card.scores())

    with pytest.raises(RequestError, match="with its query comes to"):
        llm.score(QUERY, "a" * 9000)
    [cut] = llm.score(QUERY, "#" * 9000, truncate_prompt_tokens=400)
    assert len(cut.prompt_token_ids) == 400
    assert card.tokenizer.decode(cut.prompt_token_ids).replace("#", "") == f"{opening()}<Document>: {SUFFIX}"
    with pytest.raises(RequestError, match="`instruction` is only for"):
        llm.classify("a", pooling_params=PoolingParams(instruction="Be kind"))


def test_the_published_files_give_the_tokens_the_template_and_the_activation(published):
    llm = LLM(published.folder, dtype="float32")
    assert_near(torch.tensor(scores(llm, QUERY)).sigmoid(), published.scores("Find it"))


def test_a_ggufs_template_for_reranking_is_filled_in(card):
    metadata = byte_level() | {"tokenizer.chat_template.rerank": "Q: {query}\nD: {document}\n\n"}
    source = tokenizer_files(Header("model.gguf", metadata, {}, []))["additional_chat_templates/rerank.jinja"]
    assert ScoreTemplate(load_tokenizer(card.folder, required=True), source, "").render("a", "b") == "Q: a\nD: b\n\n"


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"classifier_from_token": ["no such", YES]}, "'no such', which is no token"), ({"method": "other"}, "'other'")],
)
def test_a_wrong_override_is_named(card, changes, message):
    with pytest.raises(StartupError, match=message):
        LLM(card.folder, hf_overrides=OVERRIDES | changes)


def test_the_first_release_without_overrides_is_told_of_them(card):
    with pytest.raises(StartupError, match="classifier_from_token"):
        LLM(card.folder, convert="classify")
    with pytest.raises(RequestError, match="classifier_from_token"):
        LLM(card.folder).score(QUERY, TEXTS)


def served_scores(folder, *flags):
    """Those of /score, and those of /rerank with the instruction "Go", in the order of the texts."""
    with serving(folder, "--dtype", "float32", *flags) as server:
        data = server.post("/score", {"text_1": QUERY, "text_2": TEXTS}).json()["data"]
        results = server.post("/v1/rerank", {"query": QUERY, "documents": TEXTS, "instruction": "Go"}).json()["results"]
    ranked = {each["index"]: each["relevance_score"] for each in results}
    assert list(ranked) == sorted(ranked, key=ranked.get, reverse=True)
    return torch.tensor([[each["score"] for each in data], [ranked[index] for index in range(len(TEXTS))]])


@pytest.mark.slow
def test_the_routes_score_on_two_ranks(card):
    found = served_scores(card.folder, "-tp", "2", "--task", "score", "--hf_overrides", json.dumps(OVERRIDES))
    assert_near(found, [card.scores(), card.scores("Go")])


@pytest.mark.slow
def test_the_published_files_are_served_with_no_flags(published):
    assert_near(served_scores(published.folder).sigmoid(), [published.scores("Find it"), published.scores("Go")])


@pytest.mark.slow
def test_vllms_whole_command_gives_probabilities_by_its_own_template(published, tmp_path):
    (file := tmp_path / "reranker.jinja").write_text(template(f'"Now: " ~ instruction | default("{USUAL}", true)'))
    flags = "--runner", "pooling", "--convert", "classify", "--chat-template", file
    found = served_scores(published.folder, *flags, "--hf-overrides", json.dumps(OVERRIDES))
    assert_near(found, [published.scores("Now: Find it"), published.scores("Now: Go")])
