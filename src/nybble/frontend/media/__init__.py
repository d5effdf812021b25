"""Images and video: from what a request names to the pixels, tokens and positions that the engine takes.

In the server's process, or the caller's:

parts      A message's part becomes an `attachment`.
expansion  Makes a prompt with attachments into tokens and pictures. The way in.
opening    Gets an attachment's bytes from the `loader`, and its size: one of the `images`, or a `video`.
download   Fetches a URL, from allowed `addresses` and within the request's `allowance`.
layout     Text and tokens from a size alone, in the way of `qwen` or of `smolvlm`.
decoders   The worker processes, and their limits on time and memory.
waiting    How a request waits for any of that, and is cancelled.

In a `worker`, which alone parses files, and speaks in `jobs`:

image_file  Images and animations, with Pillow. `formats` tells them apart.
video_file  Video, with FFmpeg.
truncation  Whether a file is whole.
scaling     Turns and scales the pixels, after `colours` has made them sRGB.
"""
