"""The device path on a real GPU: `make test-gpu`. `make test-integrations` rehearses the same tests on the CPU.

Every test takes the `device` fixture, which gives it both forms. `devices` has all that differs between the two.

These tests run on offline hosts, so they download nothing. Besides what p2psync's built-in server needs, they may
import only pytest, pytest-timeout and hypothesis.
"""
