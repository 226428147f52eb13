"""`p2psync simulate`: the real swarm core, run on modelled links and in virtual time.

    scenario        what to simulate
    loading, keys   reading a scenario file, and the keys that it may have
    run             running a scenario, and timing the patches
    node            the driver of one simulated node
    store           its store, which holds no data
    shares          the part of the model that a node holds
    versions        the signed records of the simulated trainer
    behaviours      what faulty nodes send
    network         dialling and connections
    links           queues, loss and delay on one connection
    congestion      TCP's congestion window
    clock           virtual time
    results         what a run measured, and the lower bound
    compare         the same patch sent by a relay tree or by one server
    plot            the picture of a run
    live            `--live`: a scenario between real node processes
    random_weights  the checkpoints that those publish

It may import `client` and the packages below that, and of `swarm` only the boundary. Only `cli` imports it.
"""
