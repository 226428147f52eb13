"""Where ZeRO-3 and FSDP1 are refused. FSDP1 is real, on two ranks. ZeRO-3's marks are put on as DeepSpeed puts them."""

from contextlib import closing
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

import p2psync
from tests.support.processes import LOOPBACK, PATIENCE
from tests.support.ranks import Job

pytestmark = pytest.mark.integrations


def layers():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))


def under_zero3(model, is_gathered=False):
    for number, parameter in enumerate(model.parameters()):
        parameter.ds_id = number
        parameter.ds_shape = parameter.shape
        if not is_gathered:
            parameter.data = torch.empty(0)
    return model


def test_zero3_is_refused_on_every_path_but_publishing_the_model(nodes):
    from p2psync.integrations.peft import publish
    from p2psync.integrations.trl import WeightTransfer

    publisher = nodes.publisher()
    subscriber = nodes.subscriber(publisher.invite)
    subscriber.wait(publisher.publish(under_zero3(layers(), is_gathered=True)), PATIENCE)
    assert torch.equal(subscriber.state_dict()["1.weight"], layers()[1].weight)
    model = under_zero3(layers())
    adapted = under_zero3(peft.get_peft_model(layers(), peft.LoraConfig(target_modules=["0"])))
    patch = p2psync.diff(layers(), layers())
    planned = SimpleNamespace(state=SimpleNamespace(deepspeed_plugin=SimpleNamespace(zero_stage=3)))
    paths = [
        lambda: publisher.publish(model.named_parameters()),
        lambda: publisher.publish(dict(model.named_parameters())),
        lambda: publisher.publish(model.state_dict()),
        lambda: publisher.publish(pair for pair in model.state_dict().items()),
        lambda: publish(publisher, adapted),
        lambda: publish(publisher, adapted, merge=False),
        lambda: WeightTransfer(None).attach(SimpleNamespace(model=model)),
        lambda: WeightTransfer(None).attach(SimpleNamespace(model=layers(), accelerator=planned)),
        lambda: subscriber.apply(model),
        lambda: subscriber.apply(dict(model.named_parameters())),
        lambda: p2psync.diff(layers(), model),
        lambda: p2psync.diff(model.state_dict(), layers()),
        lambda: p2psync.apply(model, patch),
        lambda: p2psync.Subscriber(publisher.invite, nodes.folder / "based", listen=[], base=model),
        lambda: p2psync.Subscriber(publisher.invite, nodes.folder / "based", listen=[], base=model.state_dict()),
    ]
    for path in paths:
        with pytest.raises(p2psync.UsageError, match=r"ZeRO-3.*(GatheredParameters|use ZeRO-2 or FSDP2)"):
            path()
    assert publisher.status()["reserved"] == 1


def fsdp1_on_every_path():
    from p2psync.integrations.peft import publish
    from p2psync.integrations.trl import PublishCallback, WeightTransfer

    def sharded(model, use_orig_params):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=use_orig_params)

    def check_refused(function, *arguments):
        with pytest.raises(p2psync.UsageError, match=r"FSDP1.*use FSDP2"):
            function(*arguments)

    with p2psync.Publisher("trainer", listen=LOOPBACK, linger=0) as publisher:
        for use_orig_params in (False, True):
            model = sharded(layers(), use_orig_params)
            nested = torch.nn.Sequential(layers(), sharded(layers(), use_orig_params))
            for given in (model, model.module, model.module[0], nested):
                check_refused(publisher.publish, given)
                check_refused(p2psync.diff, given, layers())
            check_refused(publisher.publish, model.named_parameters())
            check_refused(publisher.publish, model if dist.get_rank() else layers())
            check_refused(PublishCallback(publisher, dtype=None).catch_up, model, None, 0)
            check_refused(WeightTransfer(None).attach, SimpleNamespace(model=model))
            with FullyShardedDataParallel.state_dict_type(model, StateDictType.LOCAL_STATE_DICT):
                check_refused(publisher.publish, model.state_dict())
        adapted = peft.get_peft_model(layers(), peft.LoraConfig(target_modules=["0"]))
        check_refused(publish, publisher, sharded(adapted, True))

        publisher.wait(publisher.publish(model.state_dict()), nodes=0, timeout=PATIENCE)
        with p2psync.Subscriber(publisher.invite, "trainer") as subscriber:
            check_refused(subscriber.apply, model)
            torch.testing.assert_close(subscriber.state_dict(), dict(layers().state_dict()), atol=0, rtol=0)
        dist.barrier()
        return publisher.version


def test_fsdp1_is_refused_on_every_rank_and_its_full_state_dict_is_whole(tmp_path):
    with closing(Job(tmp_path, 2)) as job:
        assert job.run(fsdp1_on_every_path) == [1, 1]
