"""Multimodal input: from the images and video that a request names to the engine's tokens, pixels and positions.

In the server's process, or the caller's:

parts        Reads a message's content parts, or `multi_modal_data`, into attachments.
processor    Expands a prompt with attachments into tokens and `MultiModalItem`s. Start here.
layouts/     Each model family's placeholder text, token grids and resizing, from a size alone.
reader       Opens an attachment, and decodes it on demand.
connector    Gets the bytes of a URL. `download` fetches those of http and https, behind the guard in `ssrf`.
pool         The worker processes, with their limits on time and memory.
budgets      What a request may take, how it waits for what requests share, and how it is cancelled.

In a `worker`, which alone parses files, and takes `jobs`:

image_file   Images and animations, with Pillow.
video_file   Video, with PyAV (FFmpeg).
file_checks  A file's format, and whether it is truncated.
pixels       Colour conversion, orientation and resizing.
"""
