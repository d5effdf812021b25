"""The Python API, after vLLM's `LLM`, and the place to start reading the engine.

    prompts -> InputProcessor -> requests -> engine.step(), repeatedly -> OutputProcessor -> RequestOutput

By default, with one rank the engine runs in the caller's process. Several ranks run as child processes.
"""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from numbers import Integral
from typing import Any, Self, TypeVar

import torch
from msgspec import Struct

from nybble.checkpoint.files import locate
from nybble.compat.options import settings_from_keywords
from nybble.core.errors import EngineError, RequestError
from nybble.core.progress import progress_bar
from nybble.executor.local import LocalEngine
from nybble.executor.multiprocess import MultiprocessEngine
from nybble.frontend.chat_template.sources import is_template
from nybble.frontend.conversation import Conversation
from nybble.frontend.input_processor import InputProcessor, Prompt, read_assets
from nybble.frontend.lora import LoRARegistry, LoRARequest
from nybble.frontend.media.parts import read_multi_modal_data
from nybble.frontend.output_processor import Choice, Delta, OutputProcessor, join_deltas
from nybble.frontend.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    Outputs,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    request_output,
)
from nybble.frontend.params import PoolingParams, PoolingTask, SamplingParams, checked
from nybble.frontend.pooling_processor import Answer, PoolingJob, PoolingProcessor, ScoreInputs, Vectors
from nybble.planning.summary import describe

log = logging.getLogger(__name__)

PromptInput = str | Mapping[str, Any] | list[int]
Messages = Sequence[Mapping[str, Any]]
SamplingParamsInput = SamplingParams | Sequence[SamplingParams] | None
LoraInput = LoRARequest | Sequence[LoRARequest | None] | None
PoolingParamsInput = PoolingParams | Sequence[PoolingParams] | None
Value = TypeVar("Value")


class LLM:
    """Loads a model. The options are the engine flags of `nybble serve`, with underscores."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        settings = settings_from_keywords({"model": model, "stream_gap_seconds": 0, **options})  # Nothing streams here.
        files = locate(settings.model, settings.revision, settings.download_dir)
        self._adapters = LoRARegistry(settings, files)
        settings = self._adapters.settings
        assets = read_assets(settings, files)
        is_local = settings.layout.ranks == 1 and settings.distributed_executor_backend in (None, "uni")
        with ExitStack() as stack:
            engine = stack.enter_context(closing((LocalEngine if is_local else MultiprocessEngine)(settings, files)))
            stack.enter_context(closing(assets.media_connector))
            for line in describe(engine.ready):
                log.info("%s", line)
            self._inputs = InputProcessor(assets, settings, engine.ready.plan)
            self._shut_down = weakref.finalize(self, stack.pop_all().close)
        self._engine: LocalEngine | MultiprocessEngine | None = engine
        self._lock = threading.Lock()  # Calls from several threads step the engine one after another.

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
        return self._generate(self._read_prompts(prompts), sampling_params, lora_request, use_tqdm)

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
        self._inputs.check_generates()
        if chat_template is not None and not is_template(chat_template):
            raise RequestError("`chat_template` must be the text of a Jinja template of `messages`.", "chat_template")
        shared = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
        }
        histories = messages if _begins_with(messages, (list, tuple)) else [messages]
        conversations = (checked(shared | {"messages": each}, Conversation) for each in histories)
        prompts = [self._inputs.render_chat(each, chat_template, trusted=True) for each in conversations]
        return self._generate(prompts, sampling_params, lora_request, use_tqdm)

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
        jobs = self._pooling_jobs("embed", prompts, pooling_params, truncate_prompt_tokens)
        return self._run_pooling(jobs, lambda vector: EmbeddingOutput(vector.tolist()), use_tqdm)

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
        jobs = self._pooling_jobs("classify", prompts, pooling_params, truncate_prompt_tokens)
        return self._run_pooling(jobs, lambda vector: ClassificationOutput(vector.tolist()), use_tqdm)

    def encode(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        pooling_params: PoolingParamsInput = None,
        *,
        pooling_task: PoolingTask | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: None = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """Gives a tensor in each prompt's `outputs.data`. For the task token_embed, it has a row for each token."""
        _refuse_adapter(lora_request)
        task = PoolingParams(task=pooling_task).task  # Validates it.
        jobs = self._pooling_jobs(task, prompts, pooling_params, truncate_prompt_tokens)
        return self._run_pooling(jobs, lambda vectors: PoolingOutput(torch.tensor(vectors)), use_tqdm)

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
        """Gives an `outputs.score` for each text of `data_2`, against `data_1`: one query, or one for each."""
        _refuse_adapter(lora_request)
        texts = checked({"data_1": data_1, "data_2": data_2}, _ScoredTexts)
        queries, documents = ScoreInputs.of("data_1", texts.data_1), ScoreInputs.of("data_2", texts.data_2)
        job = self._pooling_processor("score", pooling_params, truncate_prompt_tokens).score(queries, documents)
        return self._run_pooling([job], ScoringOutput, use_tqdm)

    def get_tokenizer(self) -> Any:
        """Returns the transformers tokenizer."""
        return self._inputs.tokenizer.require("get_tokenizer")

    def close(self) -> None:
        """Frees the model and its KV cache, and ends the processes that decode media."""
        with self._lock:
            self._engine = None
            self._shut_down()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(
        self, prompts: list[Prompt], params: SamplingParamsInput, loras: LoraInput, show_progress: bool
    ) -> list[RequestOutput]:
        default = SamplingParams(max_tokens=self._inputs.default_completion_tokens)
        each_params = _for_each_prompt(params, len(prompts), SamplingParams, "sampling_params")
        each_lora = _for_each_prompt(loras, len(prompts), LoRARequest, "lora_request")
        adapters = {lora: self._adapters.requested(lora) for lora in dict.fromkeys(each_lora) if lora}
        groups = [
            self._inputs.process([prompt], (own or default).to_options(), adapter=adapters[lora] if lora else None)
            for prompt, own, lora in zip(prompts, each_params, each_lora, strict=True)
        ]
        results = self._run_engine([choice for group in groups for choice in group], show_progress)
        tokenizer = self._inputs.tokenizer
        return [request_output(group[0], [results[each] for each in group], tokenizer) for group in groups]

    def _run_engine(self, choices: list[Choice], show_progress: bool) -> dict[Choice, Delta]:
        """Steps the engine until every choice has finished. Returns each one's output, or raises the first error."""
        deltas: dict[Choice, list[Delta]] = {choice: [] for choice in choices}
        title = "Pooling" if self._inputs.plan.pooling else "Generating"
        with self._lock:
            if (engine := self._engine) is None:
                raise EngineError("This LLM has been closed. Make a new one.")
            output_processor = OutputProcessor(engine.send)
            try:
                for choice in choices:
                    output_processor.add_requests([choice], deltas[choice].append)
                with progress_bar(title, len(choices), visible=show_progress, logged=False) as advance:
                    while unfinished := len(output_processor):
                        output_processor.process_outputs(engine.step().outputs)
                        advance(unfinished - len(output_processor))
            except BaseException:
                engine.reset()  # Ctrl-C may come in the middle of a step, which cancelling requests would not repair.
                raise
        for parts in deltas.values():
            if error := parts[-1].error:
                raise error
        return {choice: join_deltas(parts) for choice, parts in deltas.items()}

    def _read_prompts(self, given: PromptInput | Sequence[PromptInput]) -> list[Prompt]:
        is_one = not isinstance(given, Sequence) or isinstance(given, str) or _begins_with(given, Integral)
        prompts: Any = [given] if is_one else given
        return [self._read_prompt(prompt) for prompt in prompts]

    def _read_prompt(self, prompt: PromptInput) -> Prompt:
        values = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
        attachments = read_multi_modal_data(values.pop("multi_modal_data", None) or {})
        for name in values.keys() - set(_PromptFields.__struct_fields__):
            if values[name] is not None:
                raise RequestError(f"`{name}` is not supported. A prompt has `prompt` or `prompt_token_ids`.", name)
        fields = checked(values, _PromptFields)
        content = self._inputs.check_token_ids(fields.prompt_token_ids, "prompt") or fields.prompt
        return self._inputs.multimodal_prompt(content, attachments, fields.mm_processor_kwargs)

    def _pooling_jobs(
        self,
        task: PoolingTask | None,
        given: PromptInput | Sequence[PromptInput],
        params: PoolingParamsInput,
        keep: int | None,
    ) -> list[PoolingJob[Vectors]]:
        prompts = self._read_prompts(given)
        if not isinstance(params, Sequence):
            return [self._pooling_processor(task, params, keep).pool(prompts)]
        each = _for_each_prompt(params, len(prompts), PoolingParams, "pooling_params")
        return [
            self._pooling_processor(task, own, keep).pool([prompt]) for prompt, own in zip(prompts, each, strict=True)
        ]

    def _pooling_processor(self, task: PoolingTask | None, params: object, keep: int | None) -> PoolingProcessor:
        if not isinstance(params, PoolingParams | None):
            raise RequestError(f"`pooling_params` must be PoolingParams, not {type(params).__name__}.")
        options = (params or PoolingParams()).to_options(truncate_prompt_tokens=keep)
        return PoolingProcessor(self._inputs, task, options, trusted=True)

    def _run_pooling(
        self, jobs: list[PoolingJob[Answer]], wrap: Callable[[Answer], Outputs], show_progress: bool
    ) -> list[PoolingRequestOutput[Outputs]]:
        results = self._run_engine([choice for job in jobs for choice in job.choices], show_progress)
        return [
            PoolingRequestOutput(
                request_id="_".join(str(choice.request.id) for choice in sources),
                outputs=wrap(answer),
                prompt_token_ids=[token for choice in sources for token in choice.request.prompt],
                num_cached_tokens=sum(results[choice].cached_tokens for choice in sources),
            )
            for job in jobs
            for sources, answer in zip(job.sources, job.answers([results[each] for each in job.choices]), strict=True)
        ]


class _PromptFields(Struct):
    prompt: str | list[int] = []  # With neither field it is refused as empty, even where "" would be embedded.
    prompt_token_ids: list[int] = []
    mm_processor_kwargs: dict[str, Any] = {}


class _ScoredTexts(Struct):
    data_1: str | list[str]
    data_2: str | list[str]


def _for_each_prompt(given: object, prompts: int, kind: type[Value], field: str) -> Sequence[Value | None]:
    """Returns each prompt's value, given one for all or a list. None stands for the default."""
    values: Sequence[Any] = given if isinstance(given, Sequence) else [given] * prompts
    if len(values) != prompts or not all(value is None or isinstance(value, kind) for value in values):
        raise RequestError(f"`{field}` must be one {kind.__name__}, or one for each of the {prompts} prompts.", field)
    return values


def _begins_with(items: object, kind: type | tuple[type, ...]) -> bool:
    return isinstance(items, Sequence) and len(items) > 0 and isinstance(items[0], kind)


def _refuse_adapter(lora_request: object) -> None:
    if lora_request is not None:
        raise RequestError("`lora_request` is only for generating. Merge the adapter into the model.", "lora_request")
