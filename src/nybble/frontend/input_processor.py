"""The input processor: turns prompts and options into engine requests, or refuses them with a RequestError.

    Conversation -render_chat-> Prompt -tokenize-> TokenizedPrompt -process-> a Choice, with its Request, for each of n

Whatever can be checked in advance is checked here, so that no request can fail a step of the engine.
"""

import dataclasses
import itertools
import logging
import random
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from nybble.checkpoint.files import locate
from nybble.checkpoint.gguf.origin import why_only_text
from nybble.core.errors import ContextLengthError, RequestError
from nybble.core.messages import Adapter, ModelFiles, Request, tenant_salt
from nybble.core.plan import Plan
from nybble.core.settings import Settings
from nybble.frontend.chat_template.renderer import ChatTemplate, load_chat_template
from nybble.frontend.conversation import Conversation
from nybble.frontend.media.connector import MediaConnector
from nybble.frontend.media.parts import Attachment, MultiModalPrompt, interleave
from nybble.frontend.media.processor import MultiModalProcessor
from nybble.frontend.output_processor import Choice
from nybble.frontend.params import COMPLETION_TOKENS, Options
from nybble.frontend.sampling import GenerationConfig, SamplingResolver, read_generation_config
from nybble.frontend.structured_output.manager import StructuredOutputManager
from nybble.frontend.tokenizer import (
    NO_SPECIAL_TOKENS,
    TokenizedPrompt,
    Tokenizer,
    check_token_ids,
    load_tokenizer,
    without_breaks,
)
from nybble.frontend.tool_parsers.parser import OutputFormat

log = logging.getLogger(__name__)

SEED_STRIDE = 0x9E3779B97F4A7C15  # Between a prompt's choices. With 1, seeds 1 and 2 would share nearly all of theirs.
_POOLING_ROUTES = {
    "embed": "It makes embeddings: use /v1/embeddings, /score or /rerank, or in Python, `embed` or `score`.",
    "classify": "It scores texts: use /classify, /score or /rerank, or in Python, `classify` or `score`.",
}

Reserve = Callable[[int], None]  # Blocks until so many bytes of decoded pixels may be held, or raises.


@dataclass(frozen=True)
class ModelAssets:
    """What the frontend reads from a model's files. It needs no plan, so it is read while the engine loads."""

    tokenizer: Tokenizer
    template: ChatTemplate
    defaults: GenerationConfig
    media_connector: MediaConnector
    why_only_text: str | None = None  # If the files lack a vision encoder that the model has.


def read_assets(settings: Settings, files: ModelFiles, *, without_pytorch: bool = False) -> ModelAssets:
    if settings.trust_remote_code:
        log.warning("--trust-remote-code has no effect: code shipped with a checkpoint is never run")
    media_connector = MediaConnector(settings.allowed_local_media_path, settings.allowed_media_domains)
    defaults, only_text = read_generation_config(settings, Path(files.folder)), why_only_text(Path(files.folder))
    if settings.tokenizer not in (None, settings.model):
        files = locate(settings.tokenizer, download_dir=settings.download_dir)
    required = settings.load_format != "dummy" or settings.tokenizer is not None
    tokenizer = load_tokenizer(Path(files.folder), required=required, without_pytorch=without_pytorch)
    return ModelAssets(
        tokenizer, load_chat_template(settings, tokenizer, Path(files.folder)), defaults, media_connector, only_text
    )


@dataclass(frozen=True)
class Prompt:
    """A prompt before tokenization: text, token ids, or texts with images and videos between them."""

    content: str | list[int] | MultiModalPrompt
    add_special_tokens: bool = True
    field: str = "prompt"  # What errors call it.
    processor_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    chat_format: OutputFormat | None = None  # For a rendered chat: what its template leads the model to write.
    parse_output: bool = False  # The caller wants thinking and tool calls parsed out of the text.


class InputProcessor:
    """Renders, tokenizes and checks the prompts for one model. Its methods may be called from any thread."""

    def __init__(self, assets: ModelAssets, settings: Settings, plan: Plan) -> None:
        self.plan, self.tokenizer, self.template = plan, assets.tokenizer, assets.template
        self.context_length = plan.limits.context_length
        self.default_completion_tokens = min(assets.defaults.max_tokens or COMPLETION_TOKENS, self.context_length)
        defaults = dataclasses.replace(
            assets.defaults, end_token_ids=self.template.replies.end_token_ids(assets.defaults.end_token_ids)
        )
        self.sampling = SamplingResolver(defaults, self.tokenizer, plan, settings.max_logprobs)
        self.request_ids = itertools.count()
        self._seeds = random.Random(settings.seed)
        end_token_ids = self.sampling.end_token_ids
        self._grammars = StructuredOutputManager(self.tokenizer, plan.vocabulary_size, end_token_ids, settings)

        self._multimodal = None
        self._why_only_text = assets.why_only_text or "this model takes only text. Leave it out"
        if plan.vision and self.tokenizer.exists:
            self._multimodal = MultiModalProcessor(
                plan.vision, plan.limits, settings, self.tokenizer, assets.media_connector
            )
        elif not settings.media_limit("image"):
            self._why_only_text = (
                "this server takes only text (--language-model-only or --limit-mm-per-prompt). Leave it out"
            )
        self._placeholders = self._multimodal.placeholders if self._multimodal else {}
        self._placeholder_ids = set(plan.vision.placeholders.values()) if plan.vision else set()
        # The template writes these in place of the placeholders, so a placeholder that a user types stays text.
        self._sentinels = {kind: f"<{kind}-{secrets.token_hex()}>" for kind in self._placeholders}

    def process(
        self,
        prompts: Sequence[Prompt],
        options: Options,
        reserve: Reserve | None = None,
        adapter: Adapter | None = None,
        tenant: int | None = None,
    ) -> list[Choice]:
        """Returns `options.n` choices for each prompt, in order. Each is one request to the engine.

        `tenant` numbers the caller's API key. Like `cache_salt`, it partitions the cache of compiled grammars.
        """
        self.check_generates()
        common = self.sampling.resolve(options)
        prompts = [self._with_answer_header(prompt, options) for prompt in prompts]
        tokenized = [self._tokenize_within_context(prompt, options) for prompt in prompts]
        formats = [self._output_format(prompt, each, options) for prompt, each in zip(prompts, tokenized, strict=True)]
        formats = self._grammars.with_grammars(formats, options, tenant_salt(tenant, options.cache_salt))
        if reserve and (size := sum(each.pixel_bytes for each in tokenized)):
            reserve(size)

        choices: list[Choice] = []
        for prompt, output_format in zip(tokenized, formats, strict=True):
            token_ids, mm_items = list(prompt.token_ids), prompt.render()
            max_tokens = min(common.max_tokens, self.context_length - len(token_ids))
            sampling = replace(common, max_tokens=max_tokens, min_tokens=min(common.min_tokens, max_tokens))
            if grammar := output_format.grammar:  # Nothing can follow a complete answer, so EOS always ends it.
                sampling = replace(sampling, grammar=grammar, ignore_eos=options.ignore_eos and not grammar.source)
            seed = self._seeds.getrandbits(64) if options.seed is None or options.seed == -1 else options.seed
            text = prompt.text and without_breaks(prompt.text)
            for copy in range(options.n):
                request = Request(
                    id=next(self.request_ids),
                    prompt=token_ids,
                    sampling=replace(sampling, seed=(seed + copy * SEED_STRIDE) % 2**64),
                    priority=options.priority,
                    cache_salt=options.cache_salt,
                    adapter=adapter,
                    mm_items=mm_items,
                    positions=prompt.positions,
                )
                choices.append(Choice(len(choices), request, text, options, self.tokenizer, output_format))
        return choices

    def render_chat(
        self,
        conversation: Conversation,
        template: str | None = None,
        *,
        trusted: bool = False,  # Only a trusted caller may attach any local file.
        parse_output: bool = False,
    ) -> Prompt:
        """Applies the chat template to a conversation."""
        attachments = self._check_attachments(conversation.attachments(trusted=trusted))
        sentinels = {self._placeholders[kind]: sentinel for kind, sentinel in self._sentinels.items()}
        text = self.template.render(conversation, template, sentinels)
        content: str | MultiModalPrompt | None = text
        if attachments or any(spelling in text for pair in sentinels.items() for spelling in pair):
            content = interleave(text, self._sentinels, attachments)
        if content is None:
            raise RequestError(
                "The chat template does not show each image and video once. Start with a --chat-template that does.",
                "messages",
            )
        chat_format = self.template.output_format(conversation, text, parse_tool_calls=parse_output)
        options = conversation.mm_processor_kwargs
        return Prompt(content, conversation.add_special_tokens, "messages", options, chat_format, parse_output)

    def multimodal_prompt(
        self, content: str | list[int], attachments: Sequence[Attachment], options: Mapping[str, Any]
    ) -> Prompt:
        """Makes a prompt in which the caller has written the model's placeholder for each attachment."""
        if isinstance(content, str):
            has_placeholder = any(placeholder in content for placeholder in self._placeholders.values())
        else:
            has_placeholder = bool(self._placeholders) and not self._placeholder_ids.isdisjoint(content)
        if not self._check_attachments(attachments) and not has_placeholder:
            return Prompt(content)
        text = content if isinstance(content, str) else self.tokenizer.decode(content)
        if (interleaved := interleave(text, self._placeholders, attachments)) is None:
            wanted = " and ".join(f"one {text} for each {kind}" for kind, text in self._placeholders.items())
            raise RequestError(f"`prompt` must have {wanted} in `multi_modal_data`.", "prompt")
        return Prompt(interleaved, isinstance(content, str), processor_options=options)

    def tokenize(self, prompt: Prompt) -> TokenizedPrompt:
        content, field = prompt.content, prompt.field
        if isinstance(content, list):
            return TokenizedPrompt(content, None)
        if isinstance(content, str):
            token_ids = self.tokenizer.encode(content, add_special_tokens=prompt.add_special_tokens, field=field)
            return TokenizedPrompt(token_ids, content)
        assert self._multimodal, "only a model with a vision encoder has interleaved prompts"
        return self._multimodal.expand(content, prompt.processor_options, prompt.add_special_tokens, field)

    def check_generates(self) -> None:
        if self.plan.task != "generate":
            raise RequestError(f"This model cannot generate text. {_POOLING_ROUTES[self.plan.task]}", "model")

    def check_token_ids(self, token_ids: Collection[int], field: str) -> list[int]:
        return check_token_ids(token_ids, self.plan.vocabulary_size, field)

    def _check_attachments(self, attachments: Sequence[Attachment]) -> Sequence[Attachment]:
        if self._multimodal:
            self._multimodal.check_counts(attachments)
        elif attachments:
            raise attachments[0].error(f"is not text, and {self._why_only_text}.")
        return attachments

    def _tokenize_within_context(self, prompt: Prompt, options: Options) -> TokenizedPrompt:
        """Tokenizes a prompt, and truncates or refuses one that does not fit the context."""
        content, field = prompt.content, prompt.field
        room = self.context_length - (0 if options.max_tokens == 0 else 1)
        keep = self._tokens_to_keep(options)
        has_media = isinstance(content, MultiModalPrompt) and bool(content.attachments)

        def too_long(size: str) -> ContextLengthError:
            remedy = "send fewer images" if has_media else "set `truncate_prompt_tokens`"
            return ContextLengthError.of(self.context_length, f"the prompt has {size}. Shorten it, or {remedy}.", field)

        if not isinstance(content, list):
            self.tokenizer.require(field)
            texts = [content] if isinstance(content, str) else content.texts
            if keep is None and self.tokenizer.surely_exceeds(texts, room, field):
                raise too_long(f"{sum(map(len, texts))} characters, which come to more than that")
        tokenized = self.tokenize(prompt)
        if not tokenized.token_ids or content == "":
            raise RequestError(f"`{field}` is empty. The model needs at least one token to continue.", field)
        if keep is not None and len(tokenized.token_ids) > keep:
            if has_media:
                raise RequestError(
                    "`truncate_prompt_tokens` cannot cut a prompt with images or video. Shorten it yourself.",
                    "truncate_prompt_tokens",
                )
            tokenized = TokenizedPrompt(self._truncate(prompt, tokenized.token_ids, keep, options), None)
        if len(tokenized.token_ids) > room:
            raise too_long(f"{len(tokenized.token_ids)} tokens, which leaves none for the output")
        self.check_token_ids(tokenized.token_ids, field)
        return tokenized

    def _tokens_to_keep(self, options: Options) -> int | None:
        keep = options.truncate_prompt_tokens
        if keep == 0:
            raise RequestError("`truncate_prompt_tokens` must be at least 1, or -1.", "truncate_prompt_tokens")
        if keep == -1:
            keep = self.context_length - (1 if options.max_tokens is None else options.max_tokens)
        if keep is not None and keep < 1:
            raise RequestError("`max_tokens` leaves no room for a truncated prompt. Ask for fewer.", "max_tokens")
        return keep

    def _truncate(self, prompt: Prompt, token_ids: list[int], keep: int, options: Options) -> list[int]:
        """Cuts a prompt to `keep` tokens. Those that the tokenizer added, such as BOS, stay if there is room."""
        special = NO_SPECIAL_TOKENS
        if prompt.add_special_tokens and not isinstance(prompt.content, list) and self.tokenizer.single.size <= keep:
            special = self.tokenizer.single
        bare = token_ids[len(special.prefix) :][: len(token_ids) - special.size]
        return special.add_to([bare], keep, options.truncation_side)[0]

    def _expects_thinking(self, options: Options) -> bool:
        has_budget = options.thinking_token_budget is not None
        return has_budget or bool(options.structured_outputs and self.template.replies.reasoning_parser)

    def _with_answer_header(self, prompt: Prompt, options: Options) -> Prompt:
        """Opens Harmony's final channel in a chat whose output must match a format from its first token."""
        tags = prompt.chat_format and prompt.chat_format.reasoning
        starts_at_once = options.structured_outputs and not (prompt.parse_output or self._expects_thinking(options))
        if starts_at_once and tags and tags.state == "possible" and isinstance(prompt.content, str):
            return dataclasses.replace(prompt, content=prompt.content + tags.answer_header)
        return prompt

    def _output_format(self, prompt: Prompt, tokenized: TokenizedPrompt, options: Options) -> OutputFormat:
        """Decides whether to look for thinking and tool calls in a prompt's output.

        Output that is not parsed must match its grammar from the first token, with no thinking before it, unless a
        thinking budget or a --reasoning-parser says that thinking is expected.
        """
        expects_thinking = self._expects_thinking(options)
        if prompt.chat_format and (prompt.parse_output or expects_thinking):
            return prompt.chat_format
        reasoning = None
        if expects_thinking and self.template.reasoning:
            reasoning = self.template.reasoning.after_text(tokenized.text or self.tokenizer.decode(tokenized.token_ids))
        chat = prompt.chat_format or OutputFormat()
        return OutputFormat(reasoning=reasoning, begins_text=chat.begins_text, markers=chat.markers)
