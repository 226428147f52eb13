"""`doctor`: what is wrong with a home, its node, or its way to the swarm."""
