"""Real models, from the hub. Run as a program, this fetches those of the slow tests."""

from nybble.checkpoint.files import fetch_weights, locate

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def downloaded(name):
    """The folder that holds the whole model."""
    files = locate(name)
    fetch_weights(files, None)
    return files.folder


if __name__ == "__main__":
    for model in SMOLLM, GPT2, SMOLVLM, GRANITE:
        downloaded(model)
