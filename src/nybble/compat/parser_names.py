"""vLLM's and LMDeploy's names for --tool-call-parser and --reasoning-parser, each with the format that it means."""

from nybble.core.errors import StartupError

TOOL_PARSER_NAMES = {
    **dict.fromkeys(("hermes", "qwen", "qwen2d5", "qwen3", "qwen3_json", "granite4"), "hermes"),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml", "qwen3coder", "granite_toolcall_parser"), "qwen3_coder"),
    **dict.fromkeys(("llama3_json", "llama4_json", "llama3"), "llama3_json"),
    **dict.fromkeys(("nemotron_json", "llama_nemotron_json"), "nemotron_json"),
    **dict.fromkeys(("openai", "gpt_oss"), "openai"),
    **{name: name for name in ("mistral", "deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "granite")},
    **{name: name for name in ("lfm2", "gemma4", "glm45", "glm47", "minimax_m2", "kimi_k2", "seed_oss", "functionary")},
}
# Many of theirs differ only in whether the prompt has opened the thinking, which Nybble reads from the prompt.
REASONING_PARSER_NAMES = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "qwen_qwq", "glm45", "intern_s1", "default"), "think"),
    **dict.fromkeys(("deepseek_v32", "deepseek_v3.2", "deepseek_v4", "glm47", "kimi_k2", "minimax_m2"), "think"),
    **dict.fromkeys(("nemotron_v3", "granite_thinking_parser"), "think"),
    **dict.fromkeys(("nano_v3", "super_v3", "ultra_v3"), "think"),  # NVIDIA's plug-ins.
    "minimax_m2_append_think": "none",  # It leaves the thinking in the text.
    **{name: name for name in ("mistral", "seed_oss", "gemma4", "openai_gptoss", "granite", "none")},
}
RESPONSE_TEMPLATE_NAME = "hf"  # Under either flag it asks for the checkpoint's response_template, as no flag does.


def resolve_parser(flag: str, name: object, names: dict[str, str]) -> str | None:
    """Returns the format that a flag's value means, or None to detect it. A hyphen counts as an underscore."""
    if name in (None, RESPONSE_TEMPLATE_NAME):
        return None
    if (key := str(name).replace("-", "_")) not in names:
        raise StartupError(f"There is no {flag} {name!r}. Leave it out, or choose: {', '.join(names)}.")
    return names[key]
