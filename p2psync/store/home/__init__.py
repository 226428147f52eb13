"""A home's folder, apart from the weights in it.

- `home`: creating and locking a home, and its small files, such as the invite and the saved positions.
- `keys`, `pem`: the root key and trainer keys, and their text form.
- `evidence`: the seals that a restart must not forget.
- `disk_budget`: whether the files that a node needs fit `max_disk`.
- `quota`: measuring the home, and evicting the other files to stay under `max_disk`.

It may import `store.retention`, `system`, `protocol` and `codec`.
"""
