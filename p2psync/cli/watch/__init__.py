"""`publish --watch`: finding each checkpoint in a training folder once it is complete, and publishing none twice.

- `watcher`: which checkpoint is next. It drives all the rest, so start here.
- `listing`: what the folder holds, from names, sizes and times alone.
- `survey`: what one reading of a whole checkpoint tells.
- `evidence`: whether a checkpoint that opens is unfinished or old. It asks the next three.
- `markers`: the files with which trainers say that a checkpoint is whole.
- `missing_weights`: whether a checkpoint has all that its config describes.
- `resaving`: whether a checkpoint that changed was completed, or is being saved over.
- `doubts`: evidence that only delays a checkpoint, and its timer.
- `moved_runs`: recognising a run whose folder was moved or copied.
- `ignored`: the warning for weights that are passed over because of their name.
- `record`: the home's file of checkpoints that were published or skipped.

This package may import `cli.ui` and the packages below `cli`.
"""
