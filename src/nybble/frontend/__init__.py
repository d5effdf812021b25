"""Text on both sides of the engine: requests become checked tokens, and tokens become text again.

On the way in:

checks     A caller's values become records: `options`, and for a chat a `conversation`.
chat       The template makes that a prompt. `trials` find what it cannot show, and `rewrites` work around that.
prompts    A prompt becomes tokens, and through `media`, pictures.
replies    What the reply may hold, and the `grammar` that keeps it to that.
admission  Puts these together: a `Request` to the engine for each choice. The way in.

On the way out:

live    Hands each of the engine's outputs to its choice.
choice  Makes it a `Delta`: text from the `detokenizer`, cut at `stops`, and parted into `pieces` of thinking, answer
        and calls of `tools`.

`assets` reads the model's files for all this. `pooling` is the way for embeddings and scores, and `arguments` and
`outputs` are the two ends of the Python API.
"""
