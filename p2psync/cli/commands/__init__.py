"""The commands' arguments and flags. Each command imports its work when it runs, which keeps `--help` quick."""
