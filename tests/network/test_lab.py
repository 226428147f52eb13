"""Each fault that the other tests rely on is really in effect.

No slow machine can fail these. `make bench-lab` shows how close the delays and rates come to those that were asked for.
"""

import errno
import signal
import socket
import statistics
import subprocess
import sys

import pytest

from simulations.netlab.link import Link, Nat
from simulations.netlab.namespace import run
from simulations.netlab.probes import congestion_control, send_datagrams, tcp_connection, tcp_mbit
from tests.support.processes import PATIENCE, is_gone

pytestmark = pytest.mark.network


def reaches(sender, receiver, version=4):
    return send_datagrams(sender, receiver, 3, 1000, version).loss < 1


@pytest.mark.parametrize(("loss", "version"), [(0.01, 4), (0.05, 6), (0.2, 4)])
def test_loss_takes_its_share_of_what_a_host_sends(lab, loss, version):
    lossy = lab.add_host(Link(loss=loss))
    clean = lab.add_host()
    count = 10_000
    six_sigma = 6 * (loss * (1 - loss) / count) ** 0.5
    assert send_datagrams(lossy, clean, count, 20_000, version).loss == pytest.approx(loss, abs=six_sigma)
    assert send_datagrams(clean, lossy, 1000, 20_000, version).loss == 0


def test_tcp_loses_one_segment_at_a_time(lab):
    lossy = lab.add_host(Link(uplink_mbit=50, loss=0.05))
    clean = lab.add_host()
    with tcp_connection(lossy, clean) as ends:
        tcp_mbit(*ends, seconds=1)
    lost = lab.lost(lossy)
    assert 0 < lost.bytes <= 1500 * lost.packets


def test_a_delay_line_carries_100_mbit_without_loss(lab):
    far = lab.add_host(Link(delay_ms=50))
    near = lab.add_host()
    probe = send_datagrams(far, near, 8000, 8300)
    assert probe.loss == 0
    assert min(probe.delays_ms) >= 50


def test_jitter_varies_the_delay_and_keeps_the_order(lab):
    far = lab.add_host(Link(delay_ms=30, jitter_ms=10))
    near = lab.add_host()
    delays = send_datagrams(far, near, 60, 50, version=6).delays_ms
    assert min(delays) >= 20
    assert statistics.stdev(delays) > 3
    assert send_datagrams(far, near, 1000, 5000).reordered < 10  # the kernel itself swaps a few between CPUs


@pytest.mark.parametrize(
    "links", [(Link(uplink_mbit=10), Link()), (Link(), Link(downlink_mbit=10))], ids=["up", "down"]
)
def test_a_capped_link_keeps_to_its_rate_and_queues_a_little(lab, links):
    sender, receiver = map(lab.add_host, links)
    with tcp_connection(sender, receiver) as ends:
        assert 0 < tcp_mbit(*ends, seconds=1.5) < 10.5
    flood = send_datagrams(sender, receiver, 1000, 20_000)
    assert flood.loss > 0.3
    assert max(flood.delays_ms) > 90


def test_hosts_use_the_congestion_control_asked_for(lab):
    with tcp_connection(lab.add_host(), lab.add_host(congestion="reno")) as ends:
        assert list(map(congestion_control, ends)) == ["cubic", "reno"]


def test_nat_hides_a_host_and_admits_only_what_is_forwarded(lab):
    hidden = lab.add_host(nat=Nat(forwards=((8080, 80),)))
    public = lab.add_host()
    with tcp_connection(hidden, public) as (near, far):
        assert far.getpeername()[0] == hidden.address != near.getsockname()[0]
    with hidden.entered(), socket.create_server(("", 80)), public.entered():
        socket.create_connection((hidden.address, 8080), PATIENCE).close()
        for address in (hidden.address, hidden.own_addresses[4]):
            with pytest.raises(TimeoutError):
                socket.create_connection((address, 80), 0.5)


@pytest.mark.parametrize("version", [4, 6])
def test_a_partition_cuts_both_ways_until_it_heals(lab, version):
    cut, with_it, other = (lab.add_host(Link(delay_ms=1)) for _ in range(3))
    lab.partition(cut, with_it)
    assert reaches(cut, with_it, version)
    assert not reaches(cut, other, version) and not reaches(other, cut, version)
    lab.heal()
    assert reaches(cut, other, version)


def test_a_host_has_routes_only_into_the_lab(lab):
    host = lab.add_host()
    only_ipv6 = lab.add_host(ip=[6])
    routes = host.namespace.run("ip", "-4", "route") + host.namespace.run("ip", "-6", "route")
    targets = {line.split()[0] for line in routes.splitlines()}
    assert targets == {"192.0.2.0/24", "198.51.100.0/24", "2001:db8::/32", host.addresses[6], "fe80::/64"}
    with only_ipv6.socket(4) as client:
        assert client.connect_ex((host.address, 80)) == errno.ENETUNREACH


_HOLD_A_LAB = """
import pathlib, sys, time
from simulations.netlab.lab import open_lab
from simulations.netlab.link import Link

with open_lab() as lab:
    program = lab.add_host(Link(delay_ms=1)).start(["sleep", "100"], pathlib.Path(sys.argv[1]))
    print(lab.name, program.pid, flush=True)
    time.sleep(100)
"""


@pytest.mark.usefixtures("lab")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_an_interrupted_lab_leaves_nothing(stop, tmp_path, pytestconfig):
    command = [sys.executable, "-c", _HOLD_A_LAB, tmp_path / "log"]
    with subprocess.Popen(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, text=True) as holder:
        name, pid = holder.stdout.readline().split()
        namespaces_before = run("ip", "netns", "list")
        holder.send_signal(stop)
    assert name in namespaces_before and name not in run("ip", "netns", "list")
    assert holder.returncode != 0 and is_gone(int(pid))
