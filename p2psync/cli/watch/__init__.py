"""The parts of `publish --watch`. `cli.watching.Watcher` drives them."""
