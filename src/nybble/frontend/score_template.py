"""Score templates: the prompt that a reranker made from a language model wants around a query and a document."""

import re
from collections.abc import Mapping

from nybble.core.errors import RequestError
from nybble.core.pooling import PoolingSpec
from nybble.frontend.tokenizer import SpecialTokens, Tokenizer

_QUERY, _DOCUMENT, _INSTRUCTION = "\ue000query\ue000", "\ue000document\ue000", "\ue000instruction\ue000"
_OPENING_LENGTH = 64  # Enough to know a prompt by, and short of any instruction that a client would change.
# The first releases of Qwen3-Reranker have their prompt only on the model's card.
_QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: '
    "{{ instruction or 'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ (messages | selectattr('role', 'eq', 'query') | first).content }}\n"
    "<Document>: {{ (messages | selectattr('role', 'eq', 'document') | first).content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


class ScoreTemplate:
    """A Jinja template of messages with the roles `query` and `document`, as sentence-transformers and vLLM have it."""

    def __init__(self, tokenizer: Tokenizer, source: str, instruction: str) -> None:
        self._tokenizer, self._source, self._instruction = tokenizer, source, instruction
        self._frame = re.split(f"({_QUERY}|{_DOCUMENT})", self.render(_QUERY, _DOCUMENT))
        example = self._render(_QUERY, _DOCUMENT, _INSTRUCTION)
        self.takes_instruction = _INSTRUCTION in example
        self._opening = example.partition("\ue000")[0].rpartition("\n")[0][:_OPENING_LENGTH]

    def render(self, query: str, document: str) -> str:
        return self._render(query, document, self._instruction)

    def is_applied_to(self, query: str) -> bool:
        """Whether the client has put the prompt into its texts itself, as vLLM's first clients had to."""
        return bool(self._opening) and query.startswith(self._opening)

    def special_tokens(self) -> SpecialTokens:
        """The prompt as tokens around a pair, so that truncation cuts only the texts."""
        indices: list[int | None] = []
        token_ids: list[int] = []
        for part in self._frame:
            index = {_QUERY: 0, _DOCUMENT: 1}.get(part)
            ids = self._tokenizer.encode(part, add_special_tokens=False, field="instruction") if index is None else [0]
            indices += [index] * len(ids)
            token_ids += ids
        return SpecialTokens(indices, token_ids, None)

    def _render(self, query: str, document: str, instruction: str) -> str:
        texts = ({"system": instruction} if instruction else {}) | {"query": query, "document": document}
        messages = [{"role": role, "content": text} for role, text in texts.items()]
        apply = self._tokenizer.require("documents").apply_chat_template
        try:
            return str(apply(messages, chat_template=self._source, tokenize=False, instruction=instruction))
        except Exception as error:  # A template is a program, and may raise anything.
            raise RequestError(
                "The template cannot render a query and a document. Start with another --chat-template.", "documents"
            ) from error


def find_score_template(tokenizer: Tokenizer, given: str | None, spec: PoolingSpec) -> str | None:
    """The template that the user has `given`, or else the model's own, if it is one for scores and not for chats."""
    own = tokenizer.require("documents").chat_template
    named = own if isinstance(own, Mapping) else {"default": own}
    for source in filter(None, (given, named.get("rerank"), named.get("default"))):
        if all(re.search(f"['\"]{role}['\"]", source) for role in ("query", "document")):
            return str(source)
    return _QWEN3_RERANKER if spec.is_qwen3_reranker else None
