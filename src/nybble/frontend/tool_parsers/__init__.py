"""Tool parsers: find a model's tool calls in its streamed output, and constrain them to their schemas.

parser             Splits output into thinking, text and calls. Start here.
harmony            Does the same for gpt-oss, whose reply is a series of messages.
response_template  Does the same by a checkpoint's own description of its replies.
formats            Each model family's format for calls, by its --tool-call-parser name.
tools              A request's tools, and the types of their arguments.
tags               The tags around calls, which the parsers share.
cursor             The streaming reader on which all parsing is written.
json_calls         Parses calls with JSON arguments: Hermes, Llama 3, Granite, Mistral, DeepSeek V3, Kimi K2 and others.
tagged_calls       Parses calls with tags around each argument: GLM, MiniMax-M2, DeepSeek V3.2 and Seed-OSS.
xml_calls          Does that, and repairs the tags, for Qwen3-Coder, Qwen3.5 and Nemotron 3.
python_calls       Parses calls in Python's syntax: LFM2.
gemma_calls        Parses calls in Gemma 4's notation.
json_repair        Rewrites arguments into valid JSON as they arrive.
grammar            The grammar of a reply with required or strict calls.
argument_grammar   The grammar of one call's arguments.
"""
