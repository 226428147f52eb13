"""What commands print.

- `output`: lines, warnings, tables and progress bars, as text or as JSON.
- `narration`: the lines that a running node's command prints, one for each version.
- `status_page`: the layout of `status`.
- `plots`: the check of `--plot`.
- `ordering`: the order of names with numbers in them.

This package may import the packages below `cli`, and nothing else of `cli`.
"""
