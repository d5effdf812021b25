import signal

# A shell makes its background jobs ignore Ctrl-C. The servers that tests start would inherit that, and never stop.
signal.signal(signal.SIGINT, signal.default_int_handler)
