"""`nybble bench`: measures the speed of any OpenAI-compatible server from outside."""
