"""One short file for each family of models.

`families` finds a config's family. `config` has what configs share, `base` what the runner knows of a model, and
`decoder` the transformer that the language models fill in. `draft_heads` has MTP and EAGLE-3.
"""
