"""The Python API: the engine behind vLLM's `LLM`. One rank runs in the caller's process, and several as children."""

import logging
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

from msgspec import Struct
from rich.console import Console
from rich.progress import Progress

from nybble.checkpoint.files import locate
from nybble.cluster.group import RankGroup
from nybble.cluster.local import LocalEngine
from nybble.cluster.summary import describe
from nybble.core.errors import EngineError, RequestError
from nybble.core.settings import make_settings
from nybble.frontend.admission import Frontend
from nybble.frontend.assets import read_assets
from nybble.frontend.chat import Conversation, is_template
from nybble.frontend.checks import checked
from nybble.frontend.choice import Choice, Delta, join
from nybble.frontend.live import LiveChoices
from nybble.frontend.logprobs import Logprob, by_prompt_position, by_token
from nybble.frontend.media.parts import read_multi_modal_data
from nybble.frontend.options import SamplingParams
from nybble.frontend.prompts import Prompt

log = logging.getLogger(__name__)

PromptInput = str | Mapping[str, Any] | list[int]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
    metrics: None = None  # As in vLLM when it keeps no statistics, which LLM never does.


class LLM:
    """Loads a model. The options are the engine flags of `nybble serve`, with underscores."""

    def __init__(self, model: str | os.PathLike[str], *, disable_log_stats: bool = True, **options: Any) -> None:
        if not disable_log_stats:
            log.warning("disable_log_stats=False has no effect: only the server keeps statistics.")
        given = {"model": model, **options}
        settings = make_settings({name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in given.items()})
        files = locate(settings.model, settings.revision, settings.download_dir)
        assets = read_assets(settings, files)
        is_local = settings.layout.ranks == 1 and settings.distributed_executor_backend in (None, "uni")
        with ExitStack() as ranks:
            engine = ranks.enter_context(closing((LocalEngine if is_local else RankGroup)(settings, files)))
            for line in describe(engine.ready):
                log.info("%s", line)
            self._frontend = Frontend(assets, settings, engine.ready.plan)
            self._end_ranks = weakref.finalize(self, ranks.pop_all().close)
        self._engine: LocalEngine | RankGroup | None = engine
        self._turn = threading.Lock()  # Calls from several threads step the engine one after another.

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Continues each prompt: text, `{"prompt": text}` or `{"prompt_token_ids": ids}`. Results keep their order.

        Either dict may add `multi_modal_data`, with an image or video for each placeholder, and `mm_processor_kwargs`.
        """
        _refuse_adapter(lora_request)
        is_one = not isinstance(prompts, Sequence) or isinstance(prompts, str) or _begins_with(prompts, Integral)
        batch: Sequence[Any] = [prompts] if is_one else prompts  # type: ignore[assignment]
        return self._complete([self._read_prompt(prompt) for prompt in batch], sampling_params, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list. `tools` are shown to the model; its calls come back as text."""
        _refuse_adapter(lora_request)
        if chat_template is not None and not is_template(chat_template):
            raise RequestError("`chat_template` must be the text of a Jinja template of `messages`.", "chat_template")
        shared = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        prompts = []
        for turns in messages if _begins_with(messages, (list, tuple)) else [messages]:
            conversation = checked(shared | {"messages": turns}, Conversation)
            prompts.append(self._frontend.prompts.of_conversation(conversation, chat_template, trusted=True))
        return self._complete(prompts, sampling_params, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._frontend.tokenizer.require("get_tokenizer")

    def close(self) -> None:
        """Frees the model and its cache."""
        with self._turn:
            self._engine = None
            self._end_ranks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_prompt(self, prompt: PromptInput) -> Prompt:
        values = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
        attachments = read_multi_modal_data(values.pop("multi_modal_data", None) or {})
        for name in values.keys() - set(_PromptFields.__struct_fields__):
            if values[name] is not None:
                raise RequestError(f"`{name}` is not supported. A prompt has `prompt` or `prompt_token_ids`.", name)
        fields = checked(values, _PromptFields)
        content = self._frontend.in_vocabulary(fields.prompt_token_ids, "prompt") or fields.prompt
        return self._frontend.prompts.with_placeholders(content, attachments, fields.mm_processor_kwargs)

    def _complete(self, prompts: list[Prompt], params: Params, show_progress: bool) -> list[RequestOutput]:
        if params is None:
            params = SamplingParams(max_tokens=self._frontend.completion_tokens)
        each = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(each) != len(prompts) or not all(isinstance(one, SamplingParams) for one in each):
            raise RequestError(
                f"`sampling_params` must be one SamplingParams, or one for each of the {len(prompts)} prompts.",
                "sampling_params",
            )
        groups = [self._frontend.admit([prompt], one.to_options()) for prompt, one in zip(prompts, each, strict=True)]
        with self._turn:
            results = self._run([choice for group in groups for choice in group], show_progress)
        return [self._request_output(group, [results[choice] for choice in group]) for group in groups]

    def _run(self, choices: list[Choice], show_progress: bool) -> dict[Choice, Delta]:
        if self._engine is None:
            raise EngineError("This LLM has been closed. Make a new one.")
        live = LiveChoices(self._engine.send)
        deltas: dict[Choice, list[Delta]] = {choice: [] for choice in choices}
        console = Console(stderr=True)
        try:
            for choice in choices:
                live.start([choice], deltas[choice].append)
            with Progress(console=console, transient=True, disable=not (show_progress and console.is_terminal)) as bar:
                task = bar.add_task("Generating", total=len(choices))
                while live:
                    live.deliver(self._engine.step().outputs)
                    bar.update(task, completed=len(choices) - len(live))
        except BaseException:
            self._engine.reset()  # Ctrl-C may come in the middle of a step, which no cancelling would mend.
            raise
        for parts in deltas.values():
            if error := parts[-1].error:
                raise error
        return {choice: join(parts) for choice, parts in deltas.items()}

    def _request_output(self, choices: list[Choice], results: list[Delta]) -> RequestOutput:
        request, first = choices[0].request, results[0]
        prompt_logprobs = None
        if request.sampling.prompt_logprobs is not None:
            prompt_logprobs = by_prompt_position(request.prompt, first.prompt_logprobs, self._frontend.tokenizer)
        return RequestOutput(
            request_id=str(request.id),
            prompt=choices[0].prompt_text,
            prompt_token_ids=request.prompt,
            prompt_logprobs=prompt_logprobs,
            outputs=[self._completion_output(result, request.sampling.logprobs is not None) for result in results],
            num_cached_tokens=first.cached_tokens,
        )

    def _completion_output(self, result: Delta, with_logprobs: bool) -> CompletionOutput:
        logprobs, total = None, None
        if with_logprobs:
            scored = zip(result.token_ids, result.logprobs, strict=True)
            logprobs = [by_token(token, scores, self._frontend.tokenizer) for token, scores in scored]
            total = sum(scores.logprob for scores in result.logprobs)
        return CompletionOutput(
            index=result.index,
            text=result.text,
            token_ids=result.token_ids,
            cumulative_logprob=total,
            logprobs=logprobs,
            finish_reason=result.finish_reason,
            stop_reason=result.stop_reason,
        )


class _PromptFields(Struct):
    prompt: str | list[int] = ""
    prompt_token_ids: list[int] = []
    mm_processor_kwargs: dict[str, Any] = {}


def _refuse_adapter(lora_request: object) -> None:
    if lora_request is not None:
        raise RequestError("`lora_request` is not supported. Merge the adapter into the model.", "lora_request")


def _begins_with(items: object, kind: type | tuple[type, ...]) -> bool:
    return isinstance(items, Sequence) and len(items) > 0 and isinstance(items[0], kind)
