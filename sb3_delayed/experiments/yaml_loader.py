"""Load YAML specs, with decimal numbers, unique keys, and errors that name their location."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, cast

import yaml

TAG_PREFIX = "tag:yaml.org,2002:"
MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 50
MAX_EXPANDED_SIZE = 1_000_000  # characters, after aliases are replaced by their values


class _SpecLoader(yaml.SafeLoader):
    """Parse ``3e-4`` and ``1e5`` as numbers, keep keys as strings, and reject duplicate keys and oversized input."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._depth = 0
        #: the size and the depth of each composed node, with its aliases expanded
        self._extents: dict[yaml.Node, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        line_number = self.peek_event().start_mark.line + 1
        depth_error = f"line {line_number} is nested more than {MAX_DEPTH} levels deep: flatten it."
        if self._depth >= MAX_DEPTH:
            raise ValueError(depth_error)
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        node = cast(yaml.Node, super().compose_node(parent, index))
        self._depth -= 1
        if not is_alias:
            self._extents[node] = self._measure_node(node)
        elif node not in self._extents:
            raise ValueError(f"line {line_number} has an alias inside its own anchor: remove the alias.")
        size, depth = self._extents[node]
        if self._depth + depth > MAX_DEPTH:
            raise ValueError(depth_error)
        if size > MAX_EXPANDED_SIZE:
            raise ValueError(
                f"line {line_number} expands to more than {MAX_EXPANDED_SIZE:,} characters: use fewer nested aliases."
            )
        return node

    def _measure_node(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 1
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        extents = [self._extents[child] for child in children]
        return 1 + sum(size for size, _ in extents), 1 + max((depth for _, depth in extents), default=0)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError) as error:  # PyYAML does not check explicitly tagged values
            raise ValueError(
                f"line {node.start_mark.line + 1} is not a valid {node.tag.removeprefix(TAG_PREFIX)}: "
                "correct the value or remove its tag."
            ) from error

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != f"{TAG_PREFIX}merge":
                if key.value in seen_keys:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats {key.value!r}: remove or rename one.")
                seen_keys.add(key.value)
                key.tag = f"{TAG_PREFIX}str"
        return node


def _construct_number(loader: _SpecLoader, node: yaml.ScalarNode) -> int | float | str:
    """Parse a scalar as a decimal number. YAML 1.1 parses ``020`` as 16 and ``15:20`` as 920."""
    text = node.value.replace("_", "").lower()
    if re.search("[:xb]", text):
        return node.value
    if node.tag == f"{TAG_PREFIX}int":
        return int(text)
    value = loader.construct_yaml_float(node)
    return int(value) if "e" in text and value.is_integer() else value


_SpecLoader.add_implicit_resolver(
    f"{TAG_PREFIX}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_SpecLoader.add_implicit_resolver(f"{TAG_PREFIX}int", re.compile(r"\d+$"), ["0"])
_SpecLoader.add_constructor(f"{TAG_PREFIX}float", _construct_number)
_SpecLoader.add_constructor(f"{TAG_PREFIX}int", _construct_number)
_SpecLoader.add_constructor(f"{TAG_PREFIX}timestamp", lambda loader, node: node.value)


def read_yaml(path: Path) -> Any:
    """
    Return the parsed contents of a YAML file, or raise ``ValueError`` if it is malformed or exceeds a limit.

    :param path: the file to read
    """
    with path.open("rb") as file:
        contents = file.read(MAX_FILE_BYTES + 1)
    if len(contents) > MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than {MAX_FILE_BYTES // 1024} KiB: check the path, or split the file.")
    try:
        return yaml.load(contents, _SpecLoader)
    except yaml.YAMLError as error:
        raise ValueError(
            "invalid YAML. Save it as UTF-8 without a code fence, indent with spaces, replace no-break spaces, and "
            f"quote text that has a colon.\n{str(error).replace('<byte string>', path.name)}"
        ) from error


def unquote_scalar(value: Any) -> Any:
    """
    Return the number or boolean that a string such as ``"3e-4"`` would be without its quotes, or else ``value``.

    :param value: any parsed value
    """
    if isinstance(value, str) and re.fullmatch(r"[-+]?\.?\w[\w.+-]*", value.strip()):
        parsed_value = yaml.load(value.strip(), _SpecLoader)
        if isinstance(parsed_value, (int, float)):
            return parsed_value
    return value


@contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """
    Prefix the message of any ``ValueError`` that the block raises.

    :param location: the prefix, such as a file name or a key of the spec
    """
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{location}: {error}") from error
