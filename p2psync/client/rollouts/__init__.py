"""Asking a swarm's engines for rollouts, and answering.

On the trainer's side, where the node has the scheduler:

- `prompts`: checks the arguments of `Publisher.submit` and `generate`.
- `rank_prompts`: joins the prompts of all ranks.
- `job_client`: gives the scheduler a job for each call, and resolves its future.

On a worker's side:

- `engine_session`: reports the served version, and takes the trainer's calls.
- `exchange_desk`: starts and cancels the tasks in an exchange, and answers it with their news.
- `task_runner`: calls the engine for each task.
- `asker`: how the engine streams, and learns that a task has been cancelled.

Of `client`, it may import only `arguments` and `local`.
"""
