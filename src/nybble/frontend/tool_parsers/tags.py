"""The tags around tool calls. Models mix up their families' formats, so every parser knows all of them."""

FENCE = "```"
CALL, CALL_CLOSE = "<tool_call>", "</tool_call>"
FUNCTION, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER, PARAMETER_CLOSE = "<parameter=", "</parameter>"
PYTHON_START, PYTHON_END = "<|tool_call_start|>", "<|tool_call_end|>"  # LFM2's.
TOOLCALL, TOOLCALL_CLOSE = "<TOOLCALL>", "</TOOLCALL>"  # Nemotron's.
INVENTED = "<tools>", "<function_call>"  # Small models write these in place of their own.
CALLS_BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, CALLS_END = (  # DeepSeek's.
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
KIMI_CALLS, KIMI_CALLS_END = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
KIMI_CALL, KIMI_ARGUMENTS, KIMI_CALL_END = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", PYTHON_END
GEMMA_CALL, GEMMA_CALL_CLOSE, GEMMA_QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
DSML = "\uff5cDSML\uff5c"  # DeepSeek V3.2's token, which begins the name of each of its tags.
START, CHANNEL, CONSTRAIN, MESSAGE, END = (  # Harmony's.
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end")
)
CLOSING = (
    *(CALL_CLOSE, FUNCTION_CLOSE, PARAMETER_CLOSE, CALL_END, CALLS_END, PYTHON_END, TOOLCALL_CLOSE),
    *("</tools>", "</function_call>", KIMI_CALLS_END, GEMMA_CALL_CLOSE, "<|call|>", END),
    *("</arg_value>", "</invoke>", "</minimax:tool_call>", "</seed:tool_call>"),
    *(f"</{DSML}{name}>" for name in ("parameter", "invoke", "function_calls", "tool_calls")),
)
AFTER_ARGUMENTS = *CLOSING, CALL, CALL_BEGIN, KIMI_CALL, GEMMA_CALL, "[TOOL_CALLS]"
LEFTOVERS = *CLOSING, "}", "]", ",", ";"  # Straight after a call, any number of these mean nothing.
