"""The marks around calls. Models mix up their families' syntaxes, so every reader knows all that end a call."""

FENCE = "```"
CALL, CALL_CLOSE = "<tool_call>", "</tool_call>"
FUNCTION, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER, PARAMETER_CLOSE = "<parameter=", "</parameter>"
MISTRAL_CALLS = "[TOOL_CALLS]"
CALLS_BEGIN, CALL_BEGIN, SEPARATOR, CALL_END, CALLS_END = (
    f"<\uff5ctool\u2581{word}\uff5c>".replace(" ", "\u2581")
    for word in ("calls begin", "call begin", "sep", "call end", "calls end")
)
INVENTED = "<tools>", "<function_call>"  # Small models write these in place of their own.

CLOSING = CALL_CLOSE, FUNCTION_CLOSE, PARAMETER_CLOSE, CALL_END, CALLS_END, "</tools>", "</function_call>"
AFTER_ARGUMENTS = *CLOSING, CALL, CALL_BEGIN, MISTRAL_CALLS
LEFT_OVER = *CLOSING, "}", "]", ",", ";"  # Straight after a call, any number of these mean nothing.
