"""The Python API: the engine behind vLLM's `LLM`. One rank runs in the caller's process, and several as children."""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self, TypeVar

import torch
from rich.console import Console
from rich.progress import Progress

from nybble.checkpoint.files import locate
from nybble.cluster.group import RankGroup
from nybble.cluster.local import LocalEngine
from nybble.cluster.summary import describe
from nybble.core import no_effect
from nybble.core.errors import EngineError, RequestError
from nybble.core.settings import Settings, make_settings
from nybble.frontend.adapters import Adapters, LoRARequest
from nybble.frontend.admission import Frontend
from nybble.frontend.arguments import (
    Messages,
    PromptInput,
    for_each_prompt,
    read_conversations,
    read_prompts,
    read_scored_texts,
)
from nybble.frontend.assets import read_assets
from nybble.frontend.choice import Choice, Delta, join
from nybble.frontend.live import LiveChoices
from nybble.frontend.options import SamplingParams
from nybble.frontend.outputs import RequestOutput, request_output
from nybble.frontend.pooling.admission import Admission, Job
from nybble.frontend.pooling.options import PoolingParams, Task
from nybble.frontend.pooling.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingOutput,
    PoolingRequestOutput,
    ScoringOutput,
)
from nybble.frontend.pooling.vectors import Vectors
from nybble.frontend.prompts import Prompt

log = logging.getLogger(__name__)

SamplingParamsInput = SamplingParams | Sequence[SamplingParams] | None
LoraInput = LoRARequest | Sequence[LoRARequest | None] | None
PoolingParamsInput = PoolingParams | Sequence[PoolingParams] | None
Answer = TypeVar("Answer")
Outputs = TypeVar("Outputs")


class LLM:
    """Loads a model. The options are the engine flags of `nybble serve`, with underscores."""

    def __init__(self, model: str | os.PathLike[str], *, disable_log_stats: bool = True, **options: Any) -> None:
        if not disable_log_stats:
            log.warning("disable_log_stats=False has no effect: only the server keeps statistics.")
        for name in sorted(options.keys() & (no_effect.KEYWORDS - set(Settings.__struct_fields__))):
            log.warning("%s=%r has no effect: it tunes another engine.", name, options.pop(name))
        given = {"model": model, "stream_gap_seconds": 0, **options}  # Nothing streams here.
        settings = make_settings(_with_paths_as_text(given))
        files = locate(settings.model, settings.revision, settings.download_dir)
        self._adapters = Adapters(settings, files)
        settings = self._adapters.settings
        assets = read_assets(settings, files)
        is_local = settings.layout.ranks == 1 and settings.distributed_executor_backend in (None, "uni")
        with ExitStack() as ranks:
            engine = ranks.enter_context(closing((LocalEngine if is_local else RankGroup)(settings, files)))
            ranks.enter_context(closing(assets.loader))
            for line in describe(engine.ready):
                log.info("%s", line)
            self._frontend = Frontend(assets, settings, engine.ready.plan)
            self._end_ranks = weakref.finalize(self, ranks.pop_all().close)
        self._engine: LocalEngine | RankGroup | None = engine
        self._turn = threading.Lock()  # Calls from several threads step the engine one after another.

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: SamplingParamsInput = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoraInput = None,
    ) -> list[RequestOutput]:
        """Continues each prompt: text, `{"prompt": text}` or `{"prompt_token_ids": ids}`. Results keep their order.

        Either dict may add `multi_modal_data`, with an image or video for each placeholder, and `mm_processor_kwargs`.
        """
        return self._complete(read_prompts(self._frontend, prompts), sampling_params, lora_request, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: SamplingParamsInput = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoraInput = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list. `tools` are shown to the model; its calls come back as text."""
        self._frontend.check_generates()
        prompts = read_conversations(
            self._frontend,
            messages,
            chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        return self._complete(prompts, sampling_params, lora_request, use_tqdm)

    def embed(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        *,
        pooling_params: PoolingParamsInput = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: None = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Gives each prompt's `outputs.embedding`."""
        _refuse_adapter(lora_request)
        jobs = self._pool("embed", prompts, pooling_params, truncate_prompt_tokens)
        return self._answer(jobs, lambda vector: EmbeddingOutput(vector.tolist()), use_tqdm)

    def classify(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        *,
        pooling_params: PoolingParamsInput = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: None = None,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Gives each prompt's `outputs.probs`."""
        _refuse_adapter(lora_request)
        jobs = self._pool("classify", prompts, pooling_params, truncate_prompt_tokens)
        return self._answer(jobs, lambda vector: ClassificationOutput(vector.tolist()), use_tqdm)

    def encode(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        pooling_params: PoolingParamsInput = None,
        *,
        pooling_task: Task | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Gives a tensor in each prompt's `outputs.data`. For the task token_embed, it has a row for each token."""
        _refuse_adapter(lora_request)
        jobs = self._pool(PoolingParams(task=pooling_task).task, prompts, pooling_params, truncate_prompt_tokens)
        return self._answer(jobs, lambda vectors: PoolingOutput(torch.tensor(vectors)), use_tqdm)

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: None = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Gives an `outputs.score` for each text of `data_2`, against the one of `data_1` or that at its own place."""
        _refuse_adapter(lora_request)
        queries, documents = read_scored_texts(data_1, data_2)
        job = self._admission("score", pooling_params, truncate_prompt_tokens).score(queries, documents)
        return self._answer([job], ScoringOutput, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._frontend.tokenizer.require("get_tokenizer")

    def close(self) -> None:
        """Frees the model and its cache, and ends the processes that decode media."""
        with self._turn:
            self._engine = None
            self._end_ranks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _complete(
        self, prompts: list[Prompt], params: SamplingParamsInput, loras: LoraInput, show_progress: bool
    ) -> list[RequestOutput]:
        frontend, usual = self._frontend, SamplingParams(max_tokens=self._frontend.completion_tokens)
        each_params = for_each_prompt(params, len(prompts), SamplingParams, "sampling_params")
        each_lora = for_each_prompt(loras, len(prompts), LoRARequest, "lora_request")
        adapters = {lora: self._adapters.requested(lora) for lora in dict.fromkeys(each_lora) if lora}
        groups = [
            frontend.admit([prompt], (own or usual).to_options(), adapter=adapters[lora] if lora else None)
            for prompt, own, lora in zip(prompts, each_params, each_lora, strict=True)
        ]
        results = self._run([choice for group in groups for choice in group], show_progress)
        return [request_output(group, [results[choice] for choice in group], frontend.tokenizer) for group in groups]

    def _pool(
        self,
        task: Task | None,
        given: PromptInput | Sequence[PromptInput],
        params: PoolingParamsInput,
        keep: int | None,
    ) -> list[Job[Vectors]]:
        prompts = read_prompts(self._frontend, given)
        if not isinstance(params, Sequence):
            return [self._admission(task, params, keep).pool(prompts)]
        each = for_each_prompt(params, len(prompts), PoolingParams, "pooling_params")
        return [self._admission(task, own, keep).pool([prompt]) for prompt, own in zip(prompts, each, strict=True)]

    def _admission(self, task: Task | None, params: object, keep: int | None) -> Admission:
        if not isinstance(params, PoolingParams | None):
            raise RequestError(f"`pooling_params` must be PoolingParams, not {type(params).__name__}.")
        options = (params or PoolingParams()).to_options(truncate_prompt_tokens=keep)
        return Admission(self._frontend, task, options, trusted=True)

    def _answer(
        self, jobs: list[Job[Answer]], spell: Callable[[Answer], Outputs], show_progress: bool
    ) -> list[PoolingRequestOutput[Outputs]]:
        results = self._run([choice for job in jobs for choice in job.choices], show_progress)
        return [
            PoolingRequestOutput(
                request_id="_".join(str(choice.request.id) for choice in sources),
                outputs=spell(answer),
                prompt_token_ids=[token for choice in sources for token in choice.request.prompt],
                num_cached_tokens=sum(results[choice].cached_tokens for choice in sources),
            )
            for job in jobs
            for sources, answer in zip(job.sources, job.answers([results[each] for each in job.choices]), strict=True)
        ]

    def _run(self, choices: list[Choice], show_progress: bool) -> dict[Choice, Delta]:
        """Steps the engine until every choice has ended. Returns the whole reply of each, or raises the first error."""
        deltas: dict[Choice, list[Delta]] = {choice: [] for choice in choices}
        with self._turn:
            if (engine := self._engine) is None:
                raise EngineError("This LLM has been closed. Make a new one.")
            live = LiveChoices(engine.send)
            try:
                for choice in choices:
                    live.start([choice], deltas[choice].append)
                with _progress_bar(show_progress) as bar:
                    task = bar.add_task("Pooling" if self._frontend.plan.pooling else "Generating", total=len(choices))
                    while live:
                        live.deliver(engine.step().outputs)
                        bar.update(task, completed=len(choices) - len(live))
            except BaseException:
                engine.reset()  # Ctrl-C may come in the middle of a step, which no cancelling would mend.
                raise
        for parts in deltas.values():
            if error := parts[-1].error:
                raise error
        return {choice: join(parts) for choice, parts in deltas.items()}


def _progress_bar(is_wanted: bool) -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not (is_wanted and console.is_terminal))


def _refuse_adapter(lora_request: object) -> None:
    if lora_request is not None:
        raise RequestError("`lora_request` is only for generating. Merge the adapter into the model.", "lora_request")


def _with_paths_as_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_paths_as_text(each) for key, each in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value
