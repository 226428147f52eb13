"""The two rules for `module.` in tensors' names. Each decides a signed root, so neither may drift toward the other."""

import pytest

from p2psync.checkpoint.tensor_names import ModuleRule, plain_names


@pytest.mark.parametrize(
    ("names", "at_start", "in_shared_prefix"),
    [
        (["module.a", "module._orig_mod.b"], ["a", "b"], ["a", "b"]),
        (["module.a", "b"], ["module.a", "b"], ["module.a", "b"]),
        (["net.module.a", "net.module.b"], ["net.module.a", "net.module.b"], ["net.a", "net.b"]),
        (["module.net.module.w"], ["net.module.w"], ["net.w"]),
        (["module.module.w", "module.modules.w"], ["module.w", "modules.w"], ["module.w", "modules.w"]),
        ([], [], []),
    ],
)
def test_the_rules_differ_only_after_a_shared_prefix(names, at_start, in_shared_prefix):
    assert plain_names(names, ModuleRule.AT_START) == at_start
    assert plain_names(names, ModuleRule.IN_SHARED_PREFIX) == in_shared_prefix
