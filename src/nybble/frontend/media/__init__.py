"""Images and video: from what a request names to the pixels, tokens and positions that the engine takes."""
