"""Text on both sides of the engine: prompts become checked requests, and sampled tokens become text again.

A request passes through two files:

input_processor     Renders, tokenizes and checks a prompt, and makes one engine `Request` for each choice.
output_processor    The table of live requests. Detokenizes each output, checks stop strings, and emits a `Delta`.

They use:

params              What a caller may ask for (`SamplingParams`, `PoolingParams`), and its validation.
sampling            Resolves those against the model's generation config.
conversation        The messages and tools of a chat request.
chat_template/      Renders a conversation, working around what the template cannot express.
tokenizer           Text to token ids and back. `tokenizer_files` loads it.
media/              Images and video.
structured_output/  Grammars for llguidance.
tool_parsers/       Finds tool calls in the output. The reasoning parser is in core/reasoning.py.

Beside them: `pooling_processor` is the input processor of embeddings and scores, `score_template` is a reranker's
prompt, `lora` holds the loaded adapters, `outputs` is what `LLM` returns, `json_limits` bounds the JSON that callers
send, and `corpus` reads the text that `nybble quantize` and `nybble compare` run on.
"""
