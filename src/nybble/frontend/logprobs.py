"""Log-probabilities in the shape that vLLM gives them, in Python and over HTTP."""

from dataclasses import dataclass

from nybble.core.messages import TokenLogprobs
from nybble.frontend.tokenizer import Tokenizer

LOWEST_LOGPROB = -9999.0


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


def clamp(logprob: float) -> float:
    """JSON cannot say minus infinity."""
    return max(LOWEST_LOGPROB, logprob)


def by_token(token_id: int, scores: TokenLogprobs, tokenizer: Tokenizer) -> dict[int, Logprob]:
    """The token that stands at a position, then the likeliest ones there, or those that the request named."""
    entries = {token_id: Logprob(clamp(scores.logprob), scores.rank, tokenizer.token_text(token_id))}
    ranks = scores.top_ranks or range(1, 1 + len(scores.top_ids))
    for other, logprob, rank in zip(scores.top_ids, scores.top_logprobs, ranks, strict=True):
        entries.setdefault(other, Logprob(clamp(logprob), rank, tokenizer.token_text(other)))
    return entries


def by_prompt_position(
    prompt: list[int], scores: list[TokenLogprobs], tokenizer: Tokenizer
) -> list[dict[int, Logprob] | None]:
    """Nothing predicts the first token, so its entry is None."""
    return [None, *(by_token(token, score, tokenizer) for token, score in zip(prompt[1:], scores, strict=True))]
