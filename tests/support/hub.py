"""Real models, from the hub. Run as a program, this fetches those of the slow tests."""

from nybble.checkpoint.files import fetch_weights, locate

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MODERNBERT = "answerdotai/ModernBERT-base"


def downloaded(name):
    """The folder that holds the whole model."""
    files = locate(name)
    fetch_weights(files, None)
    return files.folder


if __name__ == "__main__":
    for model in SMOLLM, GPT2, SMOLVLM, GRANITE, MINILM, CROSS_ENCODER, MPNET, MODERNBERT:
        downloaded(model)
