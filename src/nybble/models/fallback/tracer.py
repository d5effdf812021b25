"""Records a transformers model's forward pass on meta tensors, which have shapes but no values.

Attention and its masks are recorded whole, through transformers' interfaces for them, and so are experts.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode  # PyTorch documents it, and exports it nowhere else.
from transformers import AttentionInterface, AttentionMaskInterface

from nybble.core.errors import first_line
from nybble.models.fallback.graph import Node, UnsupportedError, ancestors, evaluate, nodes_in
from nybble.models.fallback.llama4 import restate_mixtures
from nybble.models.fallback.patterns import describe_experts
from nybble.models.fallback.pretrained import blocks_of, first_names, restoring, run_model

aten = torch.ops.aten
_META = torch.device("meta")
_IMPLEMENTATION = "nybble"
_READS_VALUES = {"item", "is_nonzero", "_local_scalar_dense", "equal"}
# These depend on strides, on an axis being of size 1, or on the size of a tensor whose values they do not need.
_RESHAPES = {"view", "_unsafe_view", "view_as", "reshape_as", "squeeze"}
_active: ContextVar["_Tracer"] = ContextVar("tracer")


class Call(NamedTuple):
    """A call of a module, with its first argument and its first result."""

    module: nn.Module
    path: str
    input: Node
    output: Node
    results: int | None  # How many it returns, if it returns a sequence.


@dataclass
class Trace:
    tokens: int
    operations: int = 0
    logits: Node = field(init=False)
    hidden_states: Node | None = None  # The base model's, which pooling takes.
    blocks: list[Call] = field(default_factory=list)  # The calls of transformer layers.
    leaves: dict[Node, Call] = field(default_factory=dict)  # Those of modules without children, by their outputs.

    @property
    def outputs(self) -> list[Node]:
        return [self.logits, *filter(None, [self.hidden_states])]


def trace(model: Any, tokens: int, most_operations: float = math.inf) -> Trace:
    """`most_operations` ends the trace of a model that loops over its tokens, which could take hours."""
    tracer = _Tracer(model, tokens, most_operations)
    with restoring(model), tracer.installed(), torch.inference_mode(), _KeepValues(), tracer:
        try:
            token_ids = tracer.result("token_ids", (), (1, tokens), torch.int64)
            tracer.trace.logits = tracer.node(run_model(model, token_ids).logits)
        except UnsupportedError:
            raise
        except Exception as error:
            raise UnsupportedError(f"{tracer.place} cannot be traced ({first_line(error)})") from error
    return tracer.trace


class _KeepValues(TorchFunctionMode):
    """Makes a tensor of given values on the CPU. The meta device would drop them before the tracer saw them.

    It also answers `tolist`, which no tracer sees.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.tolist and args[0].is_meta:
            return _active.get().values_of(args[0]).tolist()
        if func is Tensor.new_tensor:
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype} | kwargs
        if func in (torch.tensor, torch.as_tensor) and not isinstance(args[0], Tensor):
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **kwargs)


class _Tracer(TorchDispatchMode):
    def __init__(self, model: Any, tokens: int, most_operations: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self._model, self._most_operations = Trace(tokens), model, most_operations
        self._weight_names = first_names(model)
        self._nodes: dict[int, Node | None] = {}  # By a tensor's id. None if its memory was changed through another.
        self._bases: dict[int, Tensor] = {}  # What each view is of.
        self._aliases: defaultdict[int, list[Tensor]] = defaultdict(list)  # By storage. It keeps the ids in use.
        self._layouts: dict[str, tuple[Any, ...]] = {}  # Layers repeat, and most operations are slow on meta tensors.
        self._evaluated: dict[Node, Tensor] = {}
        self._paths, self._attentions, self._layer, self._is_paused = [""], 0, 0, False

    @property
    def place(self) -> str:
        return self._paths[-1] or "its forward pass"

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Changes the model so that it reports to this tracer. `restoring` undoes that."""
        blocks, modules = set(blocks_of(self._model)), list(self._model.named_modules())
        configs = [module.config for _, module in modules if hasattr(getattr(module, "config", None), "model_type")]
        restate_mixtures(self._model)
        for path, module in modules:
            forward = partial(self._experts, module) if hasattr(module, "is_concatenated") else module.forward
            module.forward = partial(self._call, module, path, module in blocks, forward)
        for config in configs:
            config._attn_implementation = _IMPLEMENTATION
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            for config in configs:
                config._attn_implementation = "eager"

    def _call(
        self, module: nn.Module, path: str, is_block: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        first = args[0] if args else kwargs.get("hidden_states")
        source = self._nodes.get(id(first))
        self._paths.append(path)
        result = forward(*args, **kwargs)
        self._paths.pop()
        results = len(result) if isinstance(result, tuple | list) else None
        output = self._nodes.get(id(result[0] if results else result))
        if is_block:
            self._layer = self._attentions
        if source and output and is_block:
            self.trace.blocks.append(Call(module, path, source, output, results))
        elif source and output and not module._modules:
            self.trace.leaves.setdefault(output, Call(module, path, source, output, results))
        if isinstance(hidden_states := getattr(result, "last_hidden_state", None), Tensor):
            self.trace.hidden_states = self.node(hidden_states)
        return result

    def node(self, tensor: Tensor) -> Node:
        if id(tensor) not in self._nodes:
            name, layout = self._weight_names.get(id(tensor)), (tuple(tensor.shape), tensor.dtype)
            if not name and tensor.is_meta:
                raise UnsupportedError(f"{self.place} uses a tensor that is neither a weight nor a buffer")
            self._bind(
                tensor, Node("weight", (), {}, *layout, name) if name else Node("constant", (tensor,), {}, *layout)
            )
        if (node := self._nodes[id(tensor)]) is None:
            raise UnsupportedError(f"{self.place} reads a tensor that was changed in place through another")
        return node

    def result(self, op: str, args: tuple[Any, ...], shape: Any, dtype: torch.dtype, **kwargs: Any) -> Tensor:
        """Records one of the operations that are not ATen's."""
        with self._paused():
            tensor = torch.empty(shape, dtype=dtype, device=_META)
        self._bind(tensor, self._new_node(op, tuple(self._mapped(args, self.node)), kwargs, tensor))
        return tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self._is_paused:  # A mask's function may read tensors that were made during the trace.
            return func(*self._mapped(args, lambda each: self.values_of(each) if each.is_meta else each), **kwargs)
        self.trace.operations += 1
        if self.trace.operations > self._most_operations:
            raise UnsupportedError("it loops over its tokens, as recurrent layers do")
        if name in ("dropout", "lift_fresh", "detach", "detach_"):
            return args[0]
        if name == "type_as" or func is aten.to.other:
            func, args, kwargs = aten.to.dtype, (args[0], args[1].dtype), {}
        if name in _READS_VALUES:
            return func(*map(self.values_of, args))
        node_args = tuple(self._mapped(args, self.node))
        node_kwargs = dict(zip(kwargs, self._mapped(list(kwargs.values()), self.node), strict=True))
        if not any(nodes_in(node_args)):  # A factory, which is to make its tensor wherever the graph runs.
            kwargs = node_kwargs = kwargs | {"device": _META}
        if func._schema.is_mutable:
            if "out" in kwargs or func.overloadpacket in (aten.unsqueeze_, aten.squeeze_, aten.transpose_):
                raise UnsupportedError(f"{self.place} calls {name} in place")
            self._change(args[0], self._new_node(func, node_args, node_kwargs, args[0]))
            return args[0]
        result = self._infer(func, args, kwargs)
        if result is args[0] or not isinstance(result, Tensor | tuple | list):
            return result
        if isinstance(result, Tensor) and (name in _RESHAPES or name == "expand_as"):
            func = aten.reshape.default if name in _RESHAPES else aten.expand.default
            node_args = node_args[0], list(result.shape)
        for index, tensor in [(None, result)] if isinstance(result, Tensor) else enumerate(result):
            self._bind(tensor, self._new_node(func, node_args, node_kwargs, tensor, index))
            if func.is_view and _storage(tensor) == _storage(args[0]):
                self._bases[id(tensor)] = args[0]
        return result

    def _infer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operation on meta tensors."""
        key = repr((func, self._mapped([args, list(kwargs.items())], _layout)))
        if layout := self._layouts.get(key):
            return torch.empty_strided(*layout[:2], dtype=layout[2], device=_META)
        named = dict(zip(kwargs, self._mapped(list(kwargs.values()), self._as_meta), strict=True))
        given = [_META if isinstance(each, torch.device) else each for each in self._mapped(args, self._as_meta)]
        try:
            result = func(*given, **named | ({"device": _META} if "device" in named else {}))
        except NotImplementedError as error:
            raise UnsupportedError(f"{self.place} calls {func.overloadpacket.__name__}, which needs values") from error
        if isinstance(result, Tensor) and not func.is_view and not any(result is each for each in given):
            self._layouts[key] = _layout(result)
        return result

    def _as_meta(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return tensor
        meta = tensor.to(_META)
        self._bind(meta, self.node(tensor))
        return meta

    def _mapped(self, values: Any, change: Callable[[Tensor], Any]) -> list[Any]:
        return [
            change(each)
            if isinstance(each, Tensor)
            else self._mapped(each, change)
            if isinstance(each, list | tuple)
            else each
            for each in values
        ]

    def _new_node(self, op: Any, args: Any, kwargs: Any, tensor: Tensor, index: int | None = None) -> Node:
        return Node(op, args, kwargs, tuple(tensor.shape), tensor.dtype, self._paths[-1], self._layer, index)

    def _bind(self, tensor: Tensor, node: Node) -> None:
        self._nodes[id(tensor)] = node
        self._aliases[_storage(tensor)].append(tensor)

    def _change(self, tensor: Tensor, changed: Node) -> None:
        """Functionalization: a write to a view becomes a new value of the tensors that it is a view of."""
        current = {id(tensor): changed}
        while (base := self._bases.get(id(tensor))) is not None:
            view, whole = self.node(tensor), self.node(base)
            if view.name in ("slice", "select"):
                op, args = getattr(aten, f"{view.name}_scatter").default, (whole, changed, *view.args[1:])
            elif view.name in ("reshape", "alias", "unsqueeze", "flatten"):
                op, args = aten.reshape.default, (changed, list(base.shape))
            else:
                break
            tensor = base
            current[id(base)] = changed = self._new_node(op, args, {}, base)
        self._nodes.update({id(each): current.get(id(each)) for each in self._aliases[_storage(tensor)]})

    def values_of(self, tensor: Tensor) -> Tensor:
        """A value that the model's Python asks for, and may branch on. It must follow from the prompt's length."""
        node = self.node(tensor)
        if any(each.op in ("token_ids", "weight") for each in ancestors([node])):
            raise UnsupportedError(f"the Python code of {self.place} depends on the values of its tensors")
        if node not in self._evaluated:
            with self._paused():
                self._evaluated[node] = evaluate(node, lambda weight: torch.empty(0))
        return self._evaluated[node]

    @contextmanager
    def _paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def _experts(self, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        with self._paused():
            shape = describe_experts(module, top_k_index.shape[-1])
        if not shape or not self.place.endswith(".experts"):
            raise UnsupportedError(f"{self.place} has experts of a kind that there is no kernel for")
        inputs = hidden_states, top_k_index, top_k_weights
        return self.result("experts", inputs, hidden_states.shape, hidden_states.dtype, mixture=shape)

    def mask(self, q_length: int, kv_length: int, mask_function: Callable[..., Tensor], **kwargs: Any) -> Tensor:
        with self._paused():
            window = _window_of(mask_function, q_length, kwargs.get("local_size")) if q_length == kv_length else 0
        return self.result("mask", (), (1, 1, q_length, kv_length), torch.float32, window=window)

    def attention(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, *_: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        mask = self.node(attention_mask) if isinstance(attention_mask, Tensor) else None
        while mask and mask.name in ("slice", "alias", "to") and mask.shape == mask.inputs[0].shape:
            mask = mask.inputs[0]
        if not mask or (mask.op == "mask" and mask.kwargs["window"] == 0):
            raise UnsupportedError(f"{self.place} is not causal attention")
        others = [name for name, each in kwargs.items() if isinstance(each, Tensor)]
        if mask.op != "mask" or set(others) - {"s_aux", "position_ids", "cache_position"}:
            raise UnsupportedError(f"{self.place} has a mask or bias of its own, as ALiBi and sparse attention do")
        if isinstance(window := mask.kwargs["window"], UnsupportedError):
            raise window
        self._attentions += 1
        scale, (heads, tokens, size) = kwargs.get("scaling"), query.shape[1:]
        options = {"scale": size**-0.5 if scale is None else float(scale), "soft_cap": kwargs.get("softcap")}
        inputs, shape = (query, key, value, kwargs.get("s_aux")), (1, tokens, heads, value.shape[3])
        return self.result("attention", inputs, shape, query.dtype, window=window, **options), None


def _window_of(is_visible: Callable[..., Tensor], tokens: int, hint: int | None) -> int | UnsupportedError | None:
    """A mask's sliding window, from some of its rows. It is None for all the past, and 0 if the mask is not causal."""
    if hint and tokens > 2 * hint and isinstance(early := _window_of(is_visible, 2 * hint, hint), UnsupportedError):
        return early  # A row of millions of keys takes long.
    keys, zero = torch.arange(tokens), torch.zeros((), dtype=torch.int64)

    def row(query: int) -> Tensor:
        return is_visible(zero, zero, torch.tensor(query), keys).expand(tokens)

    window = int(row(tokens - 1).sum())
    edges = (edge + step for edge in (1, window, hint or 1, tokens // 2) for step in (-1, 0, 1))
    rows = {query: row(query) for query in sorted(edges) if query < tokens}
    if any(seen[query + 1 :].any() for query, seen in rows.items()):
        return 0
    if all(seen.equal((keys <= query) & (keys > query - window)) for query, seen in rows.items()):
        return window if window < tokens else None
    return UnsupportedError("its attention is chunked, or has another mask that is not a sliding window", hint)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)  # Meta tensors have no addresses to tell them apart.


AttentionInterface.register(_IMPLEMENTATION, lambda *args, **kwargs: _active.get().attention(*args, **kwargs))
AttentionMaskInterface.register(_IMPLEMENTATION, lambda **kwargs: _active.get().mask(**kwargs))
