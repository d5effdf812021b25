"""The layers that models are assembled from. They declare their shapes, and compute through a back end.

`base` has what every layer declares, and `linear` the tensor-parallel projections. `attention`, `latent_attention`,
`rotary`, `mlp`, `experts` and `norm` make a decoder layer. `vocabulary` and `pooler` begin and end a model. `vision`
has a ViT's parts.
"""
