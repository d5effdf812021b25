"""One rank at work: its weights, its cache, and the steps that it runs."""
