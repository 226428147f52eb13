"""The `p2psync` command.

- `main`: the command line as a whole, and how it reports an error.
- `commands`: each command's arguments, flags and help.
- `settings`: taking a flag's value from a variable or the settings file instead.
- `handlers`: what each command does, a module for each.
- `demo`, `doctor`, `profile`: the three commands that need a package.
- `watch`: how `publish --watch` finds complete checkpoints.
- `ui`: lines, tables, progress bars and the status page.
- `signals`: what Ctrl-C and SIGTERM do.

This package may import any other, and none imports it. What `--help` loads imports no library but Typer.
"""
