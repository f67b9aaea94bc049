"""Tool calls, written as each format's models write them."""

import json
from functools import partial

dumps = partial(json.dumps, ensure_ascii=False)


def as_json(made, key="arguments"):
    return [dumps({"name": name, key: arguments}) for name, arguments in made]


def as_python(made):
    listed = (f"{n}({', '.join(f'{k}={v!r}' for k, v in own.items())})" for n, own in made)
    return f"[{', '.join(listed)}]"


def as_coder(name, arguments):
    shown = {k: dumps(v) if isinstance(v, (dict, list)) else str(v) for k, v in arguments.items()}
    inner = "".join(f"<parameter={key}>\n{own}\n</parameter>\n" for key, own in shown.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


def as_glm(name, arguments, gap):
    shown = {key: own if isinstance(own, str) else dumps(own) for key, own in arguments.items()}
    pairs = (
        f"<arg_key>{k}</arg_key>{gap}<arg_value>{v}</arg_value>{gap}" for k, v in shown.items()
    )
    return f"<tool_call>{name}{gap}{''.join(pairs)}</tool_call>"


def as_harmony(name, arguments):
    return (
        f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dumps(arguments)}"
    )


#: How each parser's models write a list of calls, as their chat templates have it.
WRITERS = {
    "hermes": lambda made: "\n".join(f"<tool_call>\n{c}\n</tool_call>" for c in as_json(made)),
    "qwen3_coder": lambda made: "\n".join(as_coder(*call) for call in made),
    "glm45": lambda made: "\n".join(as_glm(*call, "\n") for call in made),
    "glm47": lambda made: "".join(as_glm(*call, "") for call in made),
    "llama3_json": lambda made: "<|python_tag|>" + "; ".join(as_json(made, "parameters")),
    "llama4_json": lambda made: "".join(as_json(made, "parameters")),
    "pythonic": as_python,
    "llama4_pythonic": lambda made: f"<|python_start|>{as_python(made)}<|python_end|>",
    "mistral": lambda made: f"[TOOL_CALLS] [{', '.join(as_json(made))}]",
    "internlm": lambda made: "".join(
        f"<|action_start|><|plugin|>\n{c}<|action_end|>" for c in as_json(made, "parameters")
    ),
    "jamba": lambda made: f"<tool_calls>[\n{', '.join(as_json(made))}\n]</tool_calls>",
    "granite": lambda made: f"[{','.join(as_json(made))}]",
    "granite-20b-fc": lambda made: "\n".join(f"<function_call> {c}" for c in as_json(made)),
    "openai": lambda made: "<|end|><|start|>assistant".join(as_harmony(*call) for call in made),
}
WRITERS["qwen3_xml"] = WRITERS["qwen3_coder"]
