"""The marks around calls. Models mix up their families' syntaxes, so every reader knows all that end a call."""


def deepseeks(words: str) -> str:
    return f"<\uff5ctool {words}\uff5c>".replace(" ", "\u2581")


FENCE = "```"
CALL, CALL_CLOSE = "<tool_call>", "</tool_call>"
FUNCTION, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER, PARAMETER_CLOSE = "<parameter=", "</parameter>"
INVENTED = "<tools>", "<function_call>"  # Small models write these in place of their own.

CLOSING = (
    *(CALL_CLOSE, FUNCTION_CLOSE, PARAMETER_CLOSE),
    *(deepseeks("call end"), deepseeks("calls end")),
    *(mark.replace("<", "</") for mark in INVENTED),
)
AFTER_ARGUMENTS = *CLOSING, CALL, deepseeks("call begin"), "[TOOL_CALLS]"
LEFT_OVER = *CLOSING, "}", "]", ",", ";"  # Straight after a call, any number of these mean nothing.
