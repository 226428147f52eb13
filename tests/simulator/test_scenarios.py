"""Scenario files, and the `simulate` command."""

import json
import os
import re
from pathlib import Path

import pytest

from p2psync.errors import ScenarioError
from p2psync.simulator.keys import DISTANCE_KEYS, GROUP_KEYS, REGION_KEYS, RUN_KEYS
from p2psync.simulator.loading import load_scenario, shipped
from p2psync.simulator.run import simulate

MANUAL = (Path(__file__).parents[2] / "docs" / "simulation.md").read_text()
SMALL = ("--nodes", 4, "--patch-mb", 2)


def load(tmp_path, text, **overrides):
    (path := tmp_path / "mine.toml").write_text(text)
    return load_scenario(str(path), overrides)


def test_the_shipped_scenarios_load_by_name():
    promised = {"data-centre", "three-continents", "home-links", "lossy-edge", "partition", "newcomers", "7b"}
    promised |= {"home-nat", "three-regions", "trillion"}
    assert promised <= shipped().keys()
    assert all(load_scenario(name).description for name in shipped())
    assert (load_scenario("7b").model, load_scenario("7b").patch) == (14e9, 140e6)
    with pytest.raises(ScenarioError, match="Did you mean 'data-centre'"):
        load_scenario("data-center")


def test_the_manual_has_every_key_and_an_example_that_loads(tmp_path):
    assert [key for key in RUN_KEYS | GROUP_KEYS | DISTANCE_KEYS | REGION_KEYS if f"`{key}" not in MANUAL] == []
    scenario = load(tmp_path, re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1])
    office, rest = scenario.groups
    assert (office.count, office.uplink, office.rtt, office.loss, office.nat) == (4, 2.5e6, 0.03, 0.005, True)
    assert (rest.count, rest.uplink, scenario.source.uplink) == (8, 12.5e6, 62.5e6)


def test_a_percentage_is_a_share(tmp_path):
    assert load(tmp_path, 'loss = "5%"') == load(tmp_path, "loss = 0.05") == load(tmp_path, 'loss = "0.05"')
    assert load(tmp_path, 'loss = "5%"').groups[0].loss == 0.05


def test_flags_reach_every_link_and_keep_proportions(tmp_path):
    some_grouped = "nodes = 12\n[[group]]\ncount = 4\n[[group]]\nshare = 0.5"
    assert [group.count for group in load(tmp_path, some_grouped, nodes=6).groups] == [2, 3, 1]
    scenario = load_scenario("home-links", {"nodes": 10, "uplink": 1e6})
    assert [(group.count, group.uplink) for group in scenario.groups] == [(2, 1e6), (3, 1e6), (3, 1e6), (2, 1e6)]
    assert [group.count for group in load_scenario("newcomers", {"nodes": 12}).groups] == [2, 10]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('uplnk = "5 Mbit/s"', r"no key 'uplnk'\. Did you mean 'uplink'\?.*downlink"),
        ('uplink = "5 MB"', r"'uplink' must be a rate.*Mbit/s.*'5 MB' is not"),
        ("rtt = 80", r"'rtt' must be a time.*like 80 ms"),
        ("rtt = 80 ms", r"not valid TOML.*line 1.*quotes"),
        ("loss = 5", r"'loss' must be a share from 0 to 1"),
        ("nodes = 0", r"'nodes' must be a whole number from 1"),
        ('patch = "2 GB"\nmodel = "1 GB"', r"'patch' must be at most 'model'"),
        ("", "is empty"),
        ('nodes = "2"', "without quotes"),
        ('nodes = 4\n[[group]]\nshare = "10%"', "would get none of the 4 nodes"),
        ("patches = 2", r"'patches' above 1 needs 'step'"),
        ('[[group]]\ncount = 1\nbehaviour = "evil"', r"'behaviour' in \[\[group\]\] 1 must be one of \"honest\""),
        ('[[group]]\ncount = 1\npatch = "1 MB"', r"no key 'patch' in \[\[group\]\] 1\. It belongs above"),
        ("[group]\ncount = 1", r"\[\[group\]\], with two brackets"),
        ("[[group]]\nnat = true", r"needs either 'count' or 'share'"),
        ('[[group]]\nshare = "60%"\n[[group]]\nshare = "60%"', r"'share' must add up to at most 'nodes'"),
        ('[[group]]\ncount = 2\ncut_until = "3 s"', r"'cut_until'.*after a 'cut_from'"),
        ('[[group]]\ncount = 2\nvanishes = "3 s"', r"at least one node must stay"),
        ('[[distance]]\nbetween = ["a", "b"]\nrtt = "1 ms"', r"'between'.*names 'a'"),
        ('nat = "strict"', r"'nat' must be false, \"punchable\", or true for a strict NAT"),
        ('[source]\nregion = "a"\n[[region]]\nname = "b"', r"'name' in \[\[region\]\] 1 must be.*Those are: a"),
        ('[source]\nregion = "a"\n[[region]]\nname = "a"\n[[region]]\nname = "a"', "has one shared link"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_what_is_allowed(tmp_path, text, complaint):
    with pytest.raises(ScenarioError, match=rf"mine\.toml.*{complaint}"):
        load(tmp_path, text)


def test_the_same_seed_gives_the_same_run_in_any_process(nodes):
    def run(seed, hash_seed):
        flags = ("--loss", "1%", "--seed", seed, "--json")
        return json.loads(nodes.run("simulate", *SMALL, *flags, env=os.environ | {"PYTHONHASHSEED": hash_seed})[0])

    first = run(1, "1")
    assert first == run(1, "2")
    assert first["last_s"] != run(2, "1")["last_s"]
    assert (first["nodes"], first["converged"], first["bound_s"]) == (4, 4, pytest.approx(0.32))
    assert first["bound_s"] < first["p50_s"] <= first["p99_s"] <= first["last_s"]


def test_a_comparison_with_a_plot(nodes):
    out, _ = nodes.run("simulate", *SMALL, "--compare", "--step-s", 10, "--plot", "run.png")
    # 4 nodes x 200 MB at 50 Mbit/s, and TCP's headers.
    assert re.search(r"dense weights from one server +200 MB +134 s +13\.39 steps +93\.0%", out)
    assert all(text in out for text in ("relay tree", "patches from one server", "99%", "Retransmissions", "Wasted"))
    assert (nodes.folder / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_that_cannot_converge_says_who_was_left(nodes):
    (nodes.folder / "cut.toml").write_text(
        '[[group]]\nname = "island"\ncount = 1\ncut_from = "0 s"\n[[group]]\ncount = 2'
    )
    out, err = nodes.run("simulate", "cut.toml", "--patch-mb", 1, "--json", status=1)
    assert (json.loads(out)["converged"], json.loads(out)["last_s"]) == (2, None)
    assert "node-1 (island): it is cut off from the source" in err
    assert "--loss must be a share" in nodes.fails("simulate", "--loss", "5")


@pytest.mark.operations
def test_live_nodes_keep_to_their_links_and_mend_their_losses(nodes):
    flags = ("--nodes", 2, "--patch-mb", 2, "--uplink-mbit", 16, "--rtt-ms", 100, "--loss", "15%")
    result = json.loads(nodes.run("simulate", "--live", *flags, "--json")[0])
    assert result["converged"] == 2
    assert result["p50_s"] > result["bound_s"] == 1
    assert result["retransmissions"] > 0
    assert "cut_from" in nodes.fails("simulate", "partition", "--nodes", 3, "--live")


def test_owners_send_one_copy_to_regions_whose_nodes_hold_parts(tmp_path):
    text = shipped()["trillion"].read_text().replace("count = 16", "count = 4").replace("parts = 4", "parts = 2")
    result = simulate(
        load(tmp_path, text.replace("10 Gbit/s", "100 Mbit/s"), patch=50_000_000, model=5 * 10**9, patches=1, warm_up=0)
    )
    assert result.left == {} and result.worst.bound == pytest.approx(4) and result.worst.ratio < 2
    assert result.source_copies < 1.5 and max(result.region_copies.values()) < 1.2
    assert result.useful_bytes < 0.55 * 12 * 50e6
