"""What each command does, in a module named after it. `demo`, `doctor` and `profile` have packages beside this one.

Four modules are no command:

- `running_node`: submitting to a node that already runs, for `publish` and `rollback`.
- `publish_loop`: the loop of `publish` and `rollback`.
- `follow_loop`: the loop of `join` and `relay`.
- `engine_choice`: which engine `serve` starts.

This package may import `cli.settings`, `cli.signals`, `cli.ui`, `cli.watch` and the packages below `cli`.
"""
