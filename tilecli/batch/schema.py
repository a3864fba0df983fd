"""The JSON Schema of batch files, for editors. `python -m tilecli.batch.schema` prints it."""

import json
from typing import Any

from tilecli.batch.entries import job_commands
from tilecli.batch.variables import NAME
from tilecli.declaration.command import Command, Parameter

_JOB_KEYS: dict[str, Any] = {
    "name": {"description": "Later jobs take its result as $name.", "type": ["string", "integer"]},
    "inputs": {"description": "Files, numbers and $names.", "type": ["array", "object", "string", "number"]},
    "matrix": {"description": "Lists of values, by key; the job runs for each combination.", "type": "object"},
    "each": {"description": "A pattern; the job runs for each file, as {file}, {stem} and {parent}.", "type": "string"},
}


def _option(parameter: Parameter) -> dict[str, Any]:
    """Returns the schema of one option. Any value may also be a template, or null to undo a default."""
    own = parameter.type.schema.get("type", [])
    types = [*([own] if isinstance(own, str) else own), *(["array"] if parameter.variadic else []), "string", "null"]
    return {"description": parameter.help, **parameter.type.schema, "type": list(dict.fromkeys(types))}


def _in_any_case(name: str) -> str:
    """A pattern for a command's name, as JSON Schema has no flag for ignoring case."""
    return "".join(f"[{letter}{letter.upper()}]" if letter.isalpha() else letter for letter in name)


def schema() -> dict[str, Any]:
    # Many commands share an option, so each is defined once.
    shared: dict[str, dict[str, Any]] = {}

    def keys(command: Command) -> dict[str, Any]:
        found = {}
        for name, parameter in command.parameters.items():
            option = _option(parameter)
            title = next((t for t, known in shared.items() if known == option), f"{command.name}.{name}")
            shared[title] = option
            found[name] = found[name.replace("_", "-")] = {"$ref": f"#/definitions/{title}"}
        return found

    commands = {command.name: (command, keys(command)) for command in job_commands()}
    by_op = [
        {
            "if": {"properties": {"op": {"type": "string", "pattern": f"^{_in_any_case(name)}$"}}, "required": ["op"]},
            "then": {
                "description": command.description.partition("\n")[0],
                "properties": own | dict.fromkeys(["op", *_JOB_KEYS], True),
                "additionalProperties": False,
            },
        }
        for name, (command, own) in commands.items()
    ]
    other_spellings = {"type": "string", "pattern": rf"\{{|^({'|'.join(map(_in_any_case, commands))})$"}
    op = {"description": "The command.", "anyOf": [{"enum": list(commands)}, other_spellings]}
    text = ["string", "number", "boolean"]
    variables = {
        "description": "Values that templates use as {name}, and that --set overrides.",
        "type": ["object", "null"],
        "propertyNames": {"pattern": f"^{NAME}$"},
        "additionalProperties": {"type": [*text, "array", "null"], "items": {"type": text}},
    }
    job = {"type": "object", "properties": {"op": op, **_JOB_KEYS}, "allOf": by_op}
    defaults = {
        "description": "Options for every job whose command has them.",
        "type": ["object", "null"],
        "properties": {key: True for _, own in commands.values() for key in own},
        "additionalProperties": False,
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "tilecli batch",
        "type": "object",
        "required": ["jobs"],
        "properties": {"vars": variables, "defaults": defaults, "jobs": {"type": "array", "minItems": 1, "items": job}},
        "patternProperties": {"^x-": True},
        "additionalProperties": False,
        "definitions": shared,
    }


if __name__ == "__main__":
    print(json.dumps(schema()))
