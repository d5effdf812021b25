"""Translates a checkpoint's tensors into those of the model, by transformers' own conversion mapping."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from nybble.core.translation import Source, cannot_convert
from nybble.models.fallback.pretrained import first_names, named_weights

# A module, and one of its tensors. bitsandbytes keeps several under the name of the weight.
_MODULE_AND_PART = re.compile(r"(.*?)\.(weight\..*|[^.]*)")
_EXPERT = re.compile(r"\.(\d+)\.[^.]+$")


class Translator:
    """A `Translation` to transformers' names, but for the embedding's and the head's, which are as in every family."""

    def __init__(
        self, model: Any, tables: Mapping[str, str], needed: Collection[str], transposed: Collection[str]
    ) -> None:
        """`tables` has the modules of those two. `needed` are the modules and tensors that are read."""
        self._model, self._weights = model, named_weights(model)
        self._tables, self._needed, self._transposed = tables, needed, transposed
        conversions = get_model_conversion_mapping(model)
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self._first_names = first_names(model)
        self._ignored = [
            re.compile(pattern)
            for module in model.modules()
            for pattern in getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
        ]
        self._buffers = dict(model.named_buffers())

    def __call__(self, stored: Mapping[str, tuple[int, ...]]) -> dict[str, Source]:
        renamed: dict[str, Source] = {}
        converted: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for name in sorted(stored, key=dot_natural_key):
            target, pattern = self._rename(name)
            module, part = _split(name)
            is_quantizers = target not in self._weights
            if is_quantizers:  # Such tensors go wherever their module's weight would.
                target, pattern = self._rename(f"{module}.weight")
                if target not in self._weights:
                    renamed[self._rename(name)[0]] = Source([name])
                    continue
                target = target if pattern else f"{target.removesuffix('.weight')}.{part}"
            if pattern and (expert := self._expert_name(name, target, pattern)):
                renamed[expert] = Source([name])
            elif not pattern:
                renamed[target] = Source([name])
            elif not is_quantizers:
                converted[target].append((name, pattern))
            elif _split(target)[0] in self._needed:
                raise cannot_convert(module)
        for target, sources in converted.items():
            convert = partial(self._convert, target, sources)
            names = [name for name, _ in sources]
            for each in convert([torch.empty(stored[name], device="meta") for name in names]):
                renamed[each] = Source(names, convert=partial(_pick, convert, each))
        return self._as_read(renamed)

    def _rename(self, name: str) -> tuple[str, str | None]:
        """The model's name for a tensor, and the pattern of the converter that it must pass through, if any."""
        prefix = self._model.base_model_prefix
        found: tuple[str, str | None] = rename_source_key(
            name, self._renamings, self._converters, prefix, self._weights
        )
        if found[0] not in self._weights and name in self._weights:
            return name, None
        return found

    def _converter(self, pattern: str) -> Any:
        return next(each for each in self._converters if pattern in each.source_patterns)

    def _expert_name(self, name: str, target: str, pattern: str) -> str | None:
        """transformers stacks experts that are stored apart. Here they stay apart, so they may be in any format."""
        (module, part), (experts, stack), converter = _split(name), _split(target), self._converter(pattern)
        operations = [type(each).__name__ for each in converter.operations]
        if operations not in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]):
            return None
        if not (number := _EXPERT.search(module)) or not experts.endswith(".experts"):
            return None
        if len(converter.source_patterns) == 2:
            stack = ("gate_proj", "up_proj")[converter.source_patterns.index(pattern)]
        return f"{experts}.{number[1]}.{stack}.{part}"

    def _convert(self, target: str, sources: list[tuple[str, str]], tensors: list[Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(self._converter(sources[0][1]))
        for (name, pattern), tensor in zip(sources, tensors, strict=True):
            converter.add_tensor(target, name, pattern, tensor)
        results = converter.convert(target, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

    def _as_read(self, renamed: dict[str, Source]) -> dict[str, Source]:
        """Gives tied tensors one name, and drops those that transformers ignores or that the program does not read."""
        sources, tables = {}, {module: own for own, module in self._tables.items()}
        for name, source in renamed.items():
            module, part = _split(name)
            first = self._first_names.get(id(self._weights.get(name)), name)
            if module in tables and part != "bias":
                sources[f"{tables[module]}.{part}"] = source
            elif first in self._needed or _split(first)[0] in self._needed:
                if first == name or first not in renamed:
                    sources[first] = source._replace(is_transposed=part == "weight" and module in self._transposed)
            elif not self._is_known(name, source):
                sources[name] = source
        return sources

    def _is_known(self, name: str, source: Source) -> bool:
        """Whether a tensor belongs to a part of the model that is not served, or is one that transformers ignores."""
        if name in self._weights or name in self._buffers or f"{_split(name)[0]}.weight" in self._weights:
            return True
        return any(pattern.search(each) for pattern in self._ignored for each in (name, *source.names))


def _split(name: str) -> tuple[str, str]:
    match = _MODULE_AND_PART.fullmatch(name)
    return (match[1], match[2]) if match else ("", name)


def _pick(convert: Any, name: str, tensors: list[Tensor]) -> Tensor:
    result: Tensor = convert(tensors)[name]
    return result
