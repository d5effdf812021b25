"""Every option of the engine and of the server. Each field is a flag, and its docstring is the flag's help."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from nybble.core.adapters import parse_lora_module
from nybble.core.devices import DeviceKind, ParallelLayout
from nybble.core.multimodal import MediaKind
from nybble.core.speculation import SpeculativeConfig, read_speculation

MAX_RANKS = 1024
DEFAULT_GAP_SECONDS = 0.5
DEFAULT_MAX_LORAS = 4
DEFAULT_LORA_RANK, MAX_LORA_RANK = 16, 1024

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
CountOrZero = Annotated[int, Meta(ge=0, le=2**31 - 1)]
RankCount = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
Seconds = Annotated[int, Meta(ge=1, le=10**6)]
ByteCount = Annotated[int, Meta(ge=1, le=2**62)]
Dtype = Literal["auto", "half", "float16", "bfloat16", "float", "float32"]
DeviceName = Literal["auto", DeviceKind, "npu"]
Kernels = Literal["auto", "avx512-vnni", "avx512", "avx-vnni", "avx2", "neon", "reference"]
LogLevel = Literal["critical", "error", "warning", "info", "debug"]

DEFAULT_MEDIA_COUNT = 999
_ANY: list[str] = field(default_factory=lambda: ["*"])


class MediaLimit(Struct, frozen=True, forbid_unknown_fields=True):
    """A count in --limit-mm-per-prompt, in vLLM's longer form. The other keys have no effect here."""

    count: CountOrZero = DEFAULT_MEDIA_COUNT
    width: Count | None = None
    height: Count | None = None
    num_frames: Count | None = None


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The engine's options, under the names of vLLM's `EngineArgs`."""

    model: str
    """A checkpoint folder, a GGUF file, or a name on the Hugging Face hub (with :TYPE for a GGUF)"""
    tokenizer: str | None = None
    """Take the tokenizer from this folder or hub name instead"""
    revision: str | None = None
    """The hub branch, tag or commit"""
    download_dir: str | None = None
    """Where hub files are kept (default: the Hugging Face cache)"""
    load_format: Literal["auto", "safetensors", "gguf", "bitsandbytes", "dummy"] = "auto"
    """dummy makes up the weights, and needs only a config"""
    hf_overrides: dict[str, Any] = {}
    """JSON that patches the model's config"""
    model_impl: Literal["auto", "native", "vllm", "transformers"] = "auto"
    """Run Nybble's own code for the family (vllm means native), or transformers'. auto prefers native"""
    trust_remote_code: bool = False
    """No effect: code shipped with a checkpoint is never run"""
    quantization: str | None = None
    """int4 or int8 quantizes float or FP8 weights at load; a format's name (awq, gptq...) is checked"""
    dtype: Dtype = "auto"
    """float32 is the exact path; the others set the type of the KV cache, and of an accelerator's activations"""

    runner: Literal["auto", "generate", "pooling"] = "auto"
    """Generate text, or give vectors and scores. auto goes by the files"""
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    """embed pools any model's hidden states, without its head"""
    task: Literal["auto", "generate", "embed", "embedding", "classify", "score"] = "auto"
    """The older way to say --runner and --convert"""
    pooler_config: dict[str, Any] = {}
    """JSON with pooling_type, use_activation or dimensions, over the model's own"""

    max_model_len: Count | None = None
    """The most tokens in prompt plus output (default: the model's limit, or what fits)"""
    allow_long_max_model_len: bool = False
    """Let --max-model-len pass the model's limit (default: $VLLM_ALLOW_LONG_MAX_MODEL_LEN)"""
    max_num_seqs: Count = 128
    """The most sequences that run at once; the rest wait"""
    max_num_batched_tokens: Count | None = None
    """The most tokens in one step (default: 512, on an accelerator 2048, or more if other flags need it)"""
    stream_gap_seconds: Annotated[float, Meta(ge=0, le=10**6)] | None = None
    """While others decode, prefill in steps of about so long; 0 fills every step (default: 0.5, but 0 in LLM or with
    --max-num-batched-tokens)"""
    enable_chunked_prefill: bool = True
    """Prefill a long prompt over several steps"""
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    """Serve by arrival, or by each request's priority, lowest first"""
    async_scheduling: bool | None = None
    """Prepare a step while an NVIDIA GPU runs the last (default: on, except in a pipeline or with drafts)"""
    speculative_config: dict[str, Any] = {}
    """JSON with a method (ngram, mtp, eagle3, draft_model, none), model and so on (default: ngram and mtp on a CPU)"""

    block_size: Count = 16
    """Tokens in a block of the KV cache"""
    enable_prefix_caching: bool = True
    """Reuse the KV cache of prompts that share a prefix"""
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = 0.9
    """The share of a device's memory for weights, activations and KV cache"""
    cache_max_entry_count: Annotated[float, Meta(gt=0, le=1)] = 1.0
    """The KV cache's share of what is left"""
    kv_cache_memory_bytes: ByteCount | None = None
    """The KV cache's exact size on each device (default: $VLLM_CPU_KVCACHE_SPACE, in GiB)"""
    num_gpu_blocks_override: Count | None = None
    """The KV cache's exact size in blocks"""
    kv_cache_dtype: Literal["auto", "int8"] = "auto"
    """The KV cache's type; auto follows dtype"""

    device: DeviceName = "auto"
    """The kind of device (default: NVIDIA or Ascend accelerators, if there are any). npu means ascend"""
    device_ids: Annotated[str, Meta(pattern="^\\d{1,4}(,\\d{1,4})*$")] | None = None
    """The accelerators to use, such as 2,3, among those that are visible (default: the first ones)"""
    tensor_parallel_size: RankCount = 1
    """Devices that share each layer, in any number"""
    pipeline_parallel_size: RankCount = 1
    """Pipeline stages, which each hold consecutive layers"""
    data_parallel_size: RankCount = 1
    """Replicas of the whole model, behind the one port"""
    enable_expert_parallel: bool = False
    """The devices that share a layer each get whole experts, instead of a part of every expert"""
    distributed_executor_backend: Literal["uni", "mp", "ray"] | None = None
    """Run one worker, workers on this host (the default), or workers on Ray"""
    distributed_timeout_seconds: Seconds = 1800
    """The longest that a worker may wait for another, or take to load one layer"""
    step_timeout: Annotated[float, Meta(gt=0, le=10**6)] = 600
    """Seconds that a step may take, before its workers are restarted"""
    stall_timeout_seconds: Seconds = 10
    """The longest that a worker may be stopped, or idle while it loads"""
    kernels: Kernels = "auto"
    """A CPU's instruction set, or reference for plain PyTorch (default: the best)"""
    threads: Count | None = None
    """Threads for each worker's kernels (default: one per core of its share, at most $OMP_NUM_THREADS)"""
    enforce_eager: bool = False
    """Call the kernels from Python, instead of replaying a CUDA graph, or its like on a CPU"""
    enable_head_shortlist: bool = True
    """For requests without logprobs, find the likely tokens with a 4-bit copy of the output head"""

    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    """Seeds the requests that bring no seed of their own (default: the system's randomness)"""
    max_logprobs: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = 20
    """The most logprobs per token that a request may ask; -1: all"""
    generation_config: str = "auto"
    """Where sampling defaults come from: auto (the model's file), vllm or lmdeploy (no file), or a folder"""
    override_generation_config: dict[str, Any] = {}
    """JSON that patches the sampling defaults"""
    chat_template: str | None = None
    """A Jinja chat template, as text or a file"""
    chat_template_content_format: Literal["auto", "string", "openai"] = "auto"
    """Whether the template gets a message's text as a string, or as parts"""
    default_chat_template_kwargs: dict[str, Any] = {}
    """JSON variables for the chat template"""
    tool_call_parser: str | None = None
    """How the model writes tool calls, by vLLM's name (default: as its chat template shows)"""
    reasoning_parser: str | None = None
    """How the model marks its thinking, by vLLM's name, or none (default: as its template shows)"""
    structured_outputs_config: dict[str, Any] = {}
    """JSON with disable_any_whitespace, for compact JSON replies, or reasoning_parser"""

    language_model_only: bool = False
    """Leave the vision encoder out, and serve only text"""
    limit_mm_per_prompt: dict[Literal["image", "video", "audio"], CountOrZero | MediaLimit] = {}
    """The most images and videos in a prompt: image=4,video=0 or {"image": 4} (default: 999 of each)"""
    mm_processor_kwargs: dict[str, Any] = {}
    """JSON that patches how images and video are sized, such as max_pixels or fps"""
    mm_encoder_cache_bytes: ByteCount | None = None
    """The encoder cache's size (default: two of the largest images, and at least 32 MiB)"""
    allowed_local_media_path: str | None = None
    """The folder under which requests may name files"""
    allowed_media_domains: list[str] = []
    """The only hosts to fetch media from, public or not (default: any public address)"""

    enable_lora: bool | None = None
    """Reserve memory for LoRA adapters (default: if any are given)"""
    lora_modules: list[str] = []
    """PEFT adapters that requests may name as their model: name=path, or JSON with those keys and perhaps trained_on"""
    max_loras: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """The most adapters in one step; others wait (default: all that are given, up to 16; or else 4)"""
    max_lora_rank: Annotated[int, Meta(ge=1, le=MAX_LORA_RANK)] | None = None
    """The highest rank of an adapter (default: the highest that is given, and at least 16)"""
    max_cpu_loras: Count = 16
    """The adapters that LLM keeps between calls. A server keeps them all"""

    def __post_init__(self) -> None:
        for text in self.lora_modules:
            parse_lora_module(text)
        read_speculation(self.speculative_config, self.model)
        if self.lora_modules and self.enable_lora is False:
            raise ValueError("--lora-modules gives adapters, and --no-enable-lora turns them off. Leave one out")
        if self.layout.ranks > MAX_RANKS:
            raise ValueError(
                f"the parallel sizes multiply to {self.layout.ranks:,} ranks, and the most is {MAX_RANKS:,}"
            )
        if self.device_kind != "cpu" and self.kernels not in ("auto", "reference"):
            raise ValueError(
                f"--kernels {self.kernels} is for a CPU, and not for --device {self.device}. Leave one out"
            )
        if self.device_ids and self.distributed_executor_backend == "ray":
            raise ValueError("--device-ids cannot choose among Ray's accelerators. Hide the others from `ray start`")
        if self.layout.ranks > 1 and self.distributed_executor_backend == "uni":
            raise ValueError(f"--distributed-executor-backend uni is for one rank, not {self.layout.ranks}. Use mp")
        tasks = self._named_tasks()
        if len(tasks - {"pooling"}) > 1 or tasks >= {"generate", "pooling"}:
            raise ValueError(f"--runner, --convert and --task ask for {' and '.join(sorted(tasks))}. Keep one")

    @property
    def asked_task(self) -> str | None:
        """The task that the flags name: generate, embed, classify, or pooling for either of those two."""
        tasks = self._named_tasks()
        return next(iter(tasks - {"pooling"} or tasks), None)

    def _named_tasks(self) -> set[str]:
        task = {"embedding": "embed", "score": "pooling"}.get(self.task, self.task)
        return {self.runner, self.convert, task} - {"auto", "none"}

    @property
    def layout(self) -> ParallelLayout:
        return ParallelLayout(
            replicas=self.data_parallel_size, stages=self.pipeline_parallel_size, shards=self.tensor_parallel_size
        )

    @property
    def device_kind(self) -> DeviceKind | None:
        """The kind of device that the flags name, if any. Naming an instruction set asks for the CPU."""
        if self.device == "auto":
            return None if self.kernels in ("auto", "reference") else "cpu"
        return "ascend" if self.device == "npu" else self.device

    @property
    def speculation(self) -> SpeculativeConfig:
        return read_speculation(self.speculative_config, self.model)

    @property
    def gap_seconds(self) -> float:
        """--stream-gap-seconds, with its default resolved."""
        if not self.enable_chunked_prefill:
            return 0
        if self.stream_gap_seconds is None:
            return 0 if self.max_num_batched_tokens else DEFAULT_GAP_SECONDS
        return self.stream_gap_seconds

    @property
    def adapter_slots(self) -> int:
        """--max-loras, with its default resolved. 0 if LoRA is off."""
        return (self.max_loras or DEFAULT_MAX_LORAS) if self.enable_lora or self.lora_modules else 0

    @property
    def adapter_rank(self) -> int:
        return (self.max_lora_rank or DEFAULT_LORA_RANK) if self.adapter_slots else 0

    def media_limit(self, kind: MediaKind) -> int:
        limit = 0 if self.language_model_only else self.limit_mm_per_prompt.get(kind, DEFAULT_MEDIA_COUNT)
        return limit if isinstance(limit, int) else limit.count


class ServerSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The HTTP server's options, which the engine never sees."""

    host: str = "127.0.0.1"
    """The address to listen on"""
    port: Annotated[int, Meta(ge=0, le=65535)] = 8000
    """The port to listen on; 0 picks a free one"""
    served_model_name: list[str] = []
    """Names that requests may use (default: the model, as typed)"""
    api_key: list[str] = []
    """Bearer tokens that requests must carry (default: $VLLM_API_KEY)"""
    ssl_certfile: str | None = None
    """Serve HTTPS with this certificate, in PEM"""
    ssl_keyfile: str | None = None
    """The certificate's key, if it is not in the same file"""
    allowed_hosts: list[str] = []
    """Names that a request's Host may have beside localhost, as behind a proxy: llm.example, *.example or * (default:
    none on loopback without a key, and otherwise any)"""
    allowed_origins: Annotated[list[str], Meta(min_length=0)] = []  # Its flag may take [].
    """Origins whose pages may call the server; * is any (default: none)"""
    allowed_methods: list[str] = _ANY
    """Methods that those pages may use (default: any)"""
    allowed_headers: list[str] = _ANY
    """Headers that those pages may send (default: any)"""
    allow_credentials: bool = False
    """Let those pages send cookies"""
    root_path: str = ""
    """The path under which a proxy publishes the server"""
    max_num_queued_reqs: Count = 4096
    """The most choices that may be waiting or running; further requests get a 503"""
    max_num_queued_tokens: Count = 2**24
    """Requests get a 503 while so many prompt tokens have yet to be prefilled"""
    shutdown_timeout: Annotated[float, Meta(ge=0, le=10**6)] = 30
    """Seconds that open requests get to finish after SIGTERM"""
    disable_fastapi_docs: bool = False
    """Leave out /docs, /redoc and /openapi.json"""
    disable_metrics: bool = False
    """Leave out /metrics"""

    log_level: LogLevel = "info"
    """The level of Nybble's own log"""
    uvicorn_log_level: Literal[LogLevel, "trace"] = "warning"
    """The HTTP server's log level"""
    enable_log_requests: bool = False
    """Log a line for each request, without its body"""
    disable_log_stats: bool = False
    """Leave out the periodic line about load and throughput. /metrics stays"""
