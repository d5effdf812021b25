"""The parts that models are assembled from. They declare their shapes, and compute through a back end."""
