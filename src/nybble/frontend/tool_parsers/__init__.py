"""Tool parsers: find a model's tool calls in its streamed output, and constrain them to their schemas.

parser        Splits output into thinking, text and calls. Start here.
formats       Each model family's format for calls, by its --tool-call-parser name.
tools         A request's tools, and the types of their arguments.
tags          The tags around calls, which the parsers share.
cursor        The streaming reader on which all parsing is written.
json_calls    Parses calls with JSON arguments: Hermes, Llama 3, Granite, Mistral, DeepSeek and Nemotron Nano 2.
xml_calls     Parses calls with tagged arguments: Qwen3-Coder, Qwen3.5 and Nemotron 3.
python_calls  Parses calls in Python's syntax: LFM2.
json_repair   Rewrites arguments into valid JSON as they arrive.
grammar       The grammar for required and strict calls.
"""
