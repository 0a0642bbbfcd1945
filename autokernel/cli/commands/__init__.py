"""Each command imports the pipeline only when it runs, so that --help and status answer at once."""
