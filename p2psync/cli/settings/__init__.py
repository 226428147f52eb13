"""How a command gets each setting from a flag, a variable or the settings file. docs/settings.md has the rules.

Typer picks the first of those sources that has a value: the variable is the flag's `envvar`, and the file becomes the
command's `default_map`.

- `command`: the class of every command that takes settings, its `--config`, and `setting()` to declare one.
- `node_flags`: the flags of the commands that run a node, made from `NodeOptions`.
- `values`: every setting's name, and the check of a value from a variable or the file.
- `variables`: tidying and checking the `P2PSYNC_` variables.
- `config_file`: reading the settings file.

`command` and `node_flags` are loaded for `--help`, so they import the other modules only when a command runs. This
package may import `cli.ui` and the packages below `cli`.
"""
