"""How a pooling model (embedding, classification or reranking) turns hidden states into its output."""

from typing import Literal

from msgspec import Struct

# Which of a prompt's hidden states make its vector. With "all", each token keeps its own.
Method = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", "all"]
Activation = Literal["normalize", "sigmoid", "softmax", "tanh"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
# No file of such a checkpoint shows that it is a reranker.
RERANKER_HINT = (
    "A language model that reranks by yes or no, as the first Qwen3-Reranker does, needs classifier_from_token in "
    "--hf-overrides: see docs/embeddings.md."
)


class ActivationSwitch(Struct, kw_only=True):
    """Whether the output is normalized, or for a classifier, turned into probabilities."""

    use_activation: bool | None = None
    # vLLM's older names for it:
    normalize: bool | None = None
    activation: bool | None = None
    softmax: bool | None = None

    def activates(self, otherwise: bool) -> bool:
        switches = self.use_activation, self.normalize, self.activation, self.softmax
        return next((each for each in switches if each is not None), otherwise)


class EncoderSpec(Struct, frozen=True, kw_only=True):
    """What the frontend must know to give an encoder's tokens their positions and types."""

    token_types: int  # 0 if it has no embedding of them.
    counts_from: int | None = None  # RoBERTa's positions begin after this token's id, and pass over that token.


class TextRules(Struct, frozen=True, kw_only=True):
    """What sentence-transformers does to a text before it is tokenized."""

    lower_case: bool = False
    prompts: dict[str, str] = {}  # The instructions that may be put before it, by name.
    default_prompt: str = ""


class PoolingSpec(Struct, frozen=True, kw_only=True):
    """A model's pooler. The runner pools and projects; the frontend applies `dimensions` and the `activation`."""

    methods: list[Method]  # Their vectors are joined end to end.
    hidden_size: int
    width: int  # The size of the output, after the projections.
    activation: Activation
    use_activation: bool  # For a request that does not say.
    dimensions: int | None = None  # For a request that does not say.
    labels: list[str] = []  # A classifier's classes.
    similarity: Similarity = "cosine"
    text: TextRules = TextRules()
    encoder: EncoderSpec | None = None
    padding_id: int | None = None  # A decoder classifies by the last token that is not this.
    is_qwen3_reranker: bool = False  # Its prompt is known, though its files may lack it.

    @property
    def task(self) -> Literal["embed", "classify"]:
        return "classify" if self.labels else "embed"
