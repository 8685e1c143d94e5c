"""Describes a function to a model, from its type hints and its Google-style docstring, in the form that TRL gives."""

import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any

SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}


def of_type(hint: Any) -> dict[str, Any]:
    origin, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if origin in (typing.Union, types.UnionType):
        options = [of_type(one) for one in inner if one is not type(None)]
        if len(options) == 1:
            found = options[0]
        elif all(list(option) == ["type"] and isinstance(option["type"], str) for option in options):
            found = {"type": sorted(option["type"] for option in options)}
        else:
            found = {"anyOf": options}
        return found | ({"nullable": True} if type(None) in inner else {})
    if origin is typing.Literal:
        kinds = list(dict.fromkeys(SCALARS[type(value)] for value in inner))
        return {"type": kinds[0] if len(kinds) == 1 else kinds, "enum": list(inner)}
    if origin is list:
        return {"type": "array"} | ({"items": of_type(inner[0])} if inner else {})
    if origin is tuple:
        return {"type": "array"} | ({"prefixItems": [of_type(one) for one in inner]} if inner else {})
    if origin is dict:
        return {"type": "object"} | ({"additionalProperties": of_type(inner[1])} if inner else {})
    return {"type": SCALARS.get(hint, "object")}


def describe_function(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    summary, *rest = re.split(r"^\s*(Args|Returns|Raises):", inspect.getdoc(function) or "", flags=re.MULTILINE)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    if not summary.strip():
        raise TypeError(f"the tool `{name}` needs a docstring, which tells the model what it does")
    hints, parameters = typing.get_type_hints(function), inspect.signature(function).parameters
    named = {key: one for key, one in parameters.items() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}
    _, *notes = re.split(rf"^\s*({'|'.join(named)})(?: \([^)]*\))?:", sections.get("Args", ""), flags=re.MULTILINE)
    about = {key: " ".join(note.split()) for key, note in zip(notes[::2], notes[1::2], strict=True)}

    properties = {}
    for key in named:
        if key not in hints:
            raise TypeError(f"the tool `{name}` needs a type hint for `{key}`")
        properties[key] = of_type(hints[key])
        if key in about:
            note, _, choices = about[key].partition("(choices:")
            properties[key] |= {"enum": json.loads(choices.removesuffix(")"))} if choices else {}
            properties[key]["description"] = note.strip()
    required = [key for key, one in named.items() if one.default is one.empty]
    schema = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    described = {"name": name, "description": summary.strip(), "parameters": schema}
    if "return" in hints:
        note = sections.get("Returns", "").strip()
        described["return"] = of_type(hints["return"]) | ({"description": note} if note else {})
    return {"type": "function", "function": described}
