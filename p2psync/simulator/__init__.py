"""The node's own protocol code, on modelled links and in virtual time."""
