"""Chat templates: from a conversation to the model's prompt, without losing anything that the template cannot express.

renderer        Loads the template and applies it. Start here.
sources         Where the template comes from.
capabilities    What a template supports, found by rendering `probes`.
probes          Made-up conversations with a marker for each text.
rewrites        Changes a conversation until its probe renders in full.
control_tokens  Keeps the template's special tokens as text where a user spells them.
replies         The syntax of thinking and tool calls in what the model writes.
detection       Which format of tool calls a template shows.
tools           Writes tools, calls and results as plain text for a template that has no place for them.
"""
