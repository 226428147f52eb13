"""The one scheduler of a trainer's node, which shares every client's prompts among the swarm's engines.

- `service`: runs it on the network loop, between the clients' connections and the swarm's calls.
- `scheduler`: takes jobs and answers, and retries, duplicates or ends work. It does no I/O.
- `job_queue`: the jobs that wait, and which engine gets which next.
- `jobs`: a job, the slices that it is cut into, and the attempts to get each slice's rollouts.
- `engines`: what is known of each engine.
- `prefixes`: remembers which engines have seen which starts of prompts.
- `answer_checks`: whether an engine's rollouts fit their request.
- `engine_link`: carries attempts to one engine, as exchanges or as calls of their own.

Of `node`, it may import only `driver` and the modules that that imports.
"""
