"""`--config`: flags in YAML. A plain value is read as if it were typed, so a key of 0123 stays 0123."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import yaml

from nybble.cli.values import nested
from nybble.core.errors import StartupError


def read_config_file(name: str) -> Iterator[tuple[str, str, list[str]]]:
    """Yields each entry's place, its key, and its value as words. A value of null leaves the default."""
    try:
        loader = yaml.SafeLoader(Path(name).expanduser().read_bytes())
        root = loader.get_single_node()
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise StartupError(f"{name} must hold lines such as `max-model-len: 8192`, with a space after each colon.")
        for key, value in root.value if root else []:
            place, (_, *keys) = f"{name}, line {key.start_mark.line + 1}", _text(key).split(".")
            if keys:
                yield place, key.value, [nested(keys, _plain(loader, value))]
            elif value.tag != "tag:yaml.org,2002:null":
                yield place, key.value, _words(loader, value)
            elif not value.value:
                raise StartupError(
                    f"{place}: {key.value} has no value. Give one, in quotes if it has a #, or remove the line."
                )
    except OSError as error:
        raise StartupError(f"Cannot read --config {name}: {error.strerror}. Check the path.") from None
    except yaml.reader.ReaderError:
        raise StartupError(f"{name} is not text in UTF-8. Save it in that encoding.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise StartupError(
            f"{name}{line} is not valid YAML: {error.problem}. Indent with spaces, and quote odd values."
        ) from None
    except (TypeError, RecursionError):
        raise StartupError(
            f"{name} holds a value that JSON cannot. Put text that begins with a brace in quotes."
        ) from None


def _text(key: yaml.Node) -> str:
    if not isinstance(key.value, str):
        raise TypeError
    return key.value


def _words(loader: yaml.SafeLoader, node: yaml.Node) -> list[str]:
    if isinstance(node, yaml.SequenceNode):
        return [word for item in node.value for word in _words(loader, item)]
    if isinstance(node, yaml.MappingNode):
        return [msgspec.json.encode(_plain(loader, node)).decode()]
    return [node.value]


def _plain(loader: yaml.SafeLoader, node: yaml.Node) -> object:
    """YAML 1.1 takes 1e6 for text. So a bare value is JSON wherever it can be."""
    if isinstance(node, yaml.MappingNode):
        loader.flatten_mapping(node)
        return {_text(key): _plain(loader, value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_plain(loader, item) for item in node.value]
    if getattr(node, "style", None) is None:
        try:
            return msgspec.json.decode(node.value)
        except msgspec.DecodeError:
            return loader.construct_object(node)
    return node.value
