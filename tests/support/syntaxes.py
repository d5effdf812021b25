"""For each newer family: a miniature chat template, its special tokens, and a reply as its model writes one."""

from typing import NamedTuple

from tests.support.agent import add_marks
from tests.support.tiny_tokenizer import write_tokenizer

DSML = "\uff5cDSML\uff5c"
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "array", "items": {"type": "integer"}},
    "metric": {"type": "boolean"},
    "zip": {"type": "string"},
}
WEATHER = {"name": "weather", "description": "Forecasts", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": WEATHER}]
ARGUMENTS = [{"city": "Oslo", "days": [1, 2], "metric": True, "zip": "150"}, {"city": "Lima"}]
FIRST, SECOND = '{"city": "Oslo", "days": [1, 2], "metric": true, "zip": "150"}', '{"city": "Lima"}'
THOUGHT = "Two cities."
_BARE = [[("city", "Oslo"), ("days", "[1, 2]"), ("metric", "true"), ("zip", "150")], [("city", "Lima")]]


class Syntax(NamedTuple):
    template: str
    tokens: str  # The special ones, with spaces between.
    calls: str  # Of `ARGUMENTS`.
    thought: str = f"<think>{THOUGHT}</think>"


def _template(call, before="", after="", thought="<think>{{ m.reasoning }}</think>"):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.tool_call_id }}"
        f"{{% if m.reasoning %}}{thought}{{% endif %}}{{{{ m.content }}}}{{% if m.tool_calls %}}{before}"
        f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}{after}{{% endif %}}<|im_end|>"
        "{% endfor %}{{ '<|im_start|>assistant:' if add_generation_prompt }}"
    ).replace("\n", "{{ '\\n' }}")


def _tagged(head, argument, tail, before="", after="", between="", thought="think"):
    """`argument` has KEY and VALUE in it, and perhaps IS_TEXT."""

    def filled(key, value, is_text):
        return argument.replace("KEY", key).replace("VALUE", value).replace("IS_TEXT", is_text)

    each = filled("{{ k }}", "{{ v if v is string else v | tojson }}", "{{ (v is string) | tojson }}")
    call = f"{{% if not loop.first %}}{between}{{% endif %}}{head.replace('NAME', '{{ f.name }}')}"
    call += f"{{% for k, v in f.arguments.items() %}}{each}{{% endfor %}}{tail}"
    written = (
        head.replace("NAME", "weather")
        + "".join(filled(k, v, str(k in ("city", "zip")).lower()) for k, v in bare)
        + tail
        for bare in _BARE
    )
    template = _template(call, before, after, f"<{thought}>{{{{ m.reasoning }}}}</{thought}>")
    return Syntax(template, "", before + between.join(written) + after, f"<{thought}>{THOUGHT}</{thought}>")


_GLM_TOKENS = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <|observation|>"
_KIMI_CALL = "<|tool_call_begin|>{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
_GEMMA_VALUE = """{{ '<|"|>' + v + '<|"|>' if v is string else v | tojson | replace(' ', '') }}"""
_HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}{{ tools | tojson if tools }}<|end|>"
    "{% for m in messages %}{% if m.role in ('system', 'developer') %}"
    "{{ '<|start|>developer<|message|>' + m.content + '<|end|>' if loop.first }}"
    "{% elif m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>{% elif m.role == 'tool' %}"
    "<|start|>functions.{{ loop.previtem.tool_calls[0].function.name }}<|message|>{{ m.content }}<|end|>"
    "{% elif m.tool_calls %}{{ raise_exception('Only one of them') if m.thinking and m.content }}"
    "{% if m.thinking or m.content %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking or m.content }}"
    "<|end|>{% endif %}{% set f = m.tool_calls[0].function %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json"
    "<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}{% if loop.last and m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)

SYNTAXES = {  # By --tool-call-parser.
    "glm45": _tagged(
        "<tool_call>NAME\n", "<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n", "</tool_call>", between="\n"
    )._replace(tokens=_GLM_TOKENS),
    "glm47": _tagged("<tool_call>NAME", "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>", "</tool_call>")._replace(
        tokens=_GLM_TOKENS
    ),
    "minimax_m2": _tagged(
        '<invoke name="NAME">\n',
        '<parameter name="KEY">VALUE</parameter>\n',
        "</invoke>\n",
        "<minimax:tool_call>\n",
        "</minimax:tool_call>",
    )._replace(tokens="<think> </think> <minimax:tool_call> </minimax:tool_call>"),
    "deepseek_v32": _tagged(
        f'<{DSML}invoke name="NAME">\n',
        f'<{DSML}parameter name="KEY" string="IS_TEXT">VALUE</{DSML}parameter>\n',
        f"</{DSML}invoke>\n",
        f"<{DSML}function_calls>\n",
        f"</{DSML}function_calls>",
    )._replace(tokens=f"<think> </think> {DSML}"),
    "seed_oss": _tagged(
        "<seed:tool_call>\n<function=NAME>\n",
        "<parameter=KEY>VALUE</parameter>\n",
        "</function>\n</seed:tool_call>",
        between="\n",
        thought="seed:think",
    )._replace(tokens="<seed:think> </seed:think> <seed:tool_call> </seed:tool_call>"),
    "kimi_k2": Syntax(
        _template(
            _KIMI_CALL.format("{{ c.id }}", "{{ f.arguments | tojson }}"),
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
        ),
        "<think> </think> <|tool_calls_section_begin|> <|tool_calls_section_end|> " + _KIMI_CALL.format(" ", " "),
        f"<|tool_calls_section_begin|>{_KIMI_CALL.format('functions.weather:0', FIRST)}"
        f"{_KIMI_CALL.format('functions.weather:1', SECOND)}<|tool_calls_section_end|>",
    ),
    "gemma4": Syntax(
        _template(
            "<|tool_call>call:{{ f.name + '{' }}{% for k, v in f.arguments | dictsort %}"
            f"{{{{ ',' if not loop.first }}}}{{{{ k }}}}:{_GEMMA_VALUE}{{% endfor %}}}}<tool_call|>",
            thought="<|channel>thought\n{{ m.reasoning }}\n<channel|>",
        ),
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>',
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:[1,2],metric:true,zip:<|"|>150<|"|>}<tool_call|>'
        '<|tool_call>call:weather{city:<|"|>Lima<|"|>}<tool_call|>',
        f"<|channel>thought\n{THOUGHT}\n<channel|>",
    ),
    "mistral": Syntax(
        _template(
            "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", thought="[THINK]{{ m.reasoning }}[/THINK]"
        ),
        "[THINK] [/THINK] [TOOL_CALLS] [ARGS]",
        f"[TOOL_CALLS]weather[ARGS]{FIRST}[TOOL_CALLS]weather[ARGS]{SECOND}",
        f"[THINK]{THOUGHT}[/THINK]",
    ),
    "functionary": Syntax(
        _template("<function={{ f.name }}>{{ f.arguments | tojson }}</function>"),
        "<think> </think>",
        f"<function=weather>{FIRST}</function><function=weather>{SECOND}</function>",
    ),
    "openai": Syntax(
        _HARMONY,
        "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>",
        f" to=functions.weather<|channel|>commentary json<|message|>{FIRST}",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant",
    ),
}
VOCABULARY_SIZE = 448


def write_marked_tokenizer(folder, template=""):
    """One that has every family's special tokens."""
    write_tokenizer(folder, 384)
    tokens = dict.fromkeys(token for each in SYNTAXES.values() for token in each.tokens.split())
    add_marks(folder, list(tokens), template, special=True)
    add_marks(folder, ["\n\n"], template)
