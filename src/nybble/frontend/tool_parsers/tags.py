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
CLOSING = (
    *(CALL_CLOSE, FUNCTION_CLOSE, PARAMETER_CLOSE, CALL_END, CALLS_END, PYTHON_END, TOOLCALL_CLOSE),
    *("</tools>", "</function_call>"),
)
AFTER_ARGUMENTS = *CLOSING, CALL, CALL_BEGIN, "[TOOL_CALLS]"
LEFTOVERS = *CLOSING, "}", "]", ",", ";"  # Straight after a call, any number of these mean nothing.
