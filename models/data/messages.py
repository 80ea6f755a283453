"""Brings the messages of a record into the one form that chat templates take.

The functions raise `ValueError`, to which the caller adds the record's place.
"""

from coda_jax.models.data.records import (
    Field,
    Record,
    find_names,
    is_blank,
    kind,
    names,
    parse_cell,
)

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}


def read_messages(field: Field) -> list[Record]:
    """Takes `role` and `content`, or ShareGPT's `from` and `value`. Other keys stay."""
    messages = []
    for number, item in enumerate(field.items(), 1):
        try:
            messages.append(_message(_object(item, "it")))
        except ValueError as error:
            raise ValueError(f"message {number} of {field.name!r}: {error}") from None
    return messages


def read_tools(field: Field) -> list[Record]:
    return [_object(tool, f"an item of {field.name!r}") for tool in field.items()]


def read_variables(field: Field) -> Record:
    return _object(field.value, f"the field {field.name!r}")


def take_weight(message: Record) -> bool:
    """Removes a message's `weight`, and returns whether the message counts."""
    weight = message.pop("weight", 1)
    if weight not in (0, 1):
        raise ValueError(f"a message has the weight {weight!r}. Only 0 and 1 are supported.")
    return bool(weight)


def _message(item: Record) -> Record:
    message = {key: value for key, value in item.items() if value is not None}
    speaker = _pop(message, "role", "from")
    if speaker is None:
        raise ValueError(f"it has no 'role' or 'from' (found {names(item)}).")
    name = speaker.text().strip().lower()
    if name not in _ROLES:
        raise ValueError(f"the role {speaker.value!r} is not one of {', '.join(_ROLES)}.")
    role, content = _ROLES[name], _pop(message, "content", "value")

    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if name == "function_call" and content is not None:
        calls, content = content.value, None
    if not is_blank(calls):
        if role != "assistant":
            raise ValueError(f"it calls a tool, and its role is {role!r}.")
        calls = parse_cell(calls) if isinstance(calls, str) else calls
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call) for call in calls]
    elif content is None:
        raise ValueError(f"it has no 'content' or 'value', or a null one (found {names(item)}).")
    return {"role": role, "content": "" if content is None else _content(content, role), **message}


def _pop(message: Record, *wanted: str) -> Field | None:
    found = find_names(message, wanted)
    if len(found) > 1:
        raise ValueError(f"it has both {found[0]!r} and {found[1]!r}.")
    return Field(found[0], message.pop(found[0])) if found else None


def _content(content: Field, role: str) -> object:
    parts = content.value
    if isinstance(parts, list) and all(_is_text_part(part) for part in parts):
        return "".join(part["text"] for part in parts)
    if role in ("tool", "ipython"):
        return content.value  # A tool's result may be any JSON, which the template writes out.
    if isinstance(parts, list):
        raise ValueError('its content has a part that is not {"type": "text", "text": "…"}.')
    return read_words(content)


def read_words(field: Field) -> str:
    """A string, or a whole number: tables store an answer such as 42 as one."""
    return str(field.value) if type(field.value) is int else field.text()


def _is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _tool_call(item: object) -> Record:
    """Templates take the arguments as an object, where OpenAI's format has them as a string."""
    call = _object(item, "a tool call")
    if "function" not in call:
        call = {key: call[key] for key in ("id",) if key in call} | {
            "function": {key: value for key, value in call.items() if key not in ("id", "type")}
        }
    function = _object(call["function"], "a tool call's function")
    if not isinstance(function.get("name"), str):
        raise ValueError(f"a tool call has no 'name' (found {names(function)}).")
    arguments = function.get("arguments", function.get("parameters"))
    arguments = {} if is_blank(arguments) else _object(arguments, "a tool call's 'arguments'")
    return {"type": "function"} | call | {"function": function | {"arguments": arguments}}


def _object(value: object, what: str) -> Record:
    parsed = parse_cell(value) if isinstance(value, str) else value
    if not isinstance(parsed, dict):
        raise ValueError(f"{what} is {kind(parsed)}, and must be a JSON object.")
    return parsed
