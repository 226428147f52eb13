"""Asking a swarm's engines for rollouts, and answering."""
