"""`simulate`: running a scenario, and showing its times as tables or JSON."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from p2psync.cli.ui import output
from p2psync.cli.ui.output import bar, complain, say, size
from p2psync.cli.ui.plots import check_plot_path
from p2psync.errors import NotConvergedError, UsageError
from p2psync.simulator.compare import Scheme, compare
from p2psync.simulator.keys import LINK_KEYS, RUN_KEYS
from p2psync.simulator.loading import load_scenario, shipped
from p2psync.simulator.results import Result, Spread
from p2psync.simulator.run import simulate
from p2psync.simulator.scenario import Scenario
from p2psync.units import parse_named

_NAMES_SHOWN = 8


class ScenarioFlag(NamedTuple):
    """A flag that stands for a scenario's key."""

    name: str
    key: str
    value: object
    unit: str = ""


def list_scenarios() -> None:
    width = max(map(len, shipped()))
    for name, path in shipped().items():
        say(f"{name:{width}}  {load_scenario(str(path)).description}")


def run_simulate(
    name: str | None, flags: list[ScenarioFlag], with_others: bool, is_live: bool, as_json: bool, picture: Path | None
) -> None:
    scenario = load_scenario(name or ("small" if is_live else None), _overrides(flags))
    if scenario.has_shares and (is_live or with_others):
        raise UsageError("--live and --compare need a source with one host, and nodes that hold the whole model")
    if picture is not None:
        check_plot_path(picture)
    if not as_json:
        say(_heading(scenario) + (", between real nodes" if is_live else ""))
    with bar("Running" if is_live else "Simulating", 1, is_hidden=as_json) as progress:
        if is_live:
            from p2psync.simulator.live import run_live as run
        else:
            run = simulate
        result = run(scenario, progress.set_done)
    schemes = compare(scenario, result)
    if not with_others:
        schemes = schemes[:1]
    if as_json:
        print(json.dumps(_as_json(scenario, result, schemes), allow_nan=False), flush=True)
    else:
        _show(scenario, result, schemes)
    if picture is not None:
        from p2psync.simulator.plot import plot

        plot(picture, _heading(scenario), schemes or [Scheme("newcomers", "newcomers", scenario.model, result.worst)])
    if result.left:
        _explain_stragglers(result)
        raise NotConvergedError(f"{len(result.left)} of the nodes did not get the last version")


def _overrides(flags: list[ScenarioFlag]) -> dict[str, Any]:
    parsers = RUN_KEYS | LINK_KEYS
    return {
        key: parse_named(parsers[key], f"{value} {unit}" if unit else value, name)
        for name, key, value, unit in flags
        if value is not None
    }


def _heading(scenario: Scenario) -> str:
    patches = "a patch" if scenario.patches == 1 else f"{scenario.patches} patches"
    nodes = "1 node" if scenario.nodes == 1 else f"{scenario.nodes:,} nodes"
    links = {group.uplink for group in (scenario.source, *scenario.groups)}
    uplinks = " to ".join(dict.fromkeys(f"{8 * rate / 1e6:,g}" for rate in (min(links), max(links))))
    losses = {group.loss for group in (scenario.source, *scenario.groups)}
    up_to = "up to " if len(losses) > 1 else ""
    loss = f", and {up_to}{100 * max(losses):g}% loss" if max(losses) else ""
    return f"{scenario.name}: {patches} of {size(scenario.patch)} to {nodes}, with uplinks of {uplinks} Mbit/s{loss}"


def _seconds(value: float | None) -> str:
    if value is None:
        return "never"
    if value >= 600:
        return f"{value / 60:.1f} min" if value < 7200 else f"{value / 3600:,.1f} h"
    return f"{value:.3g} s" if value >= 0.1 else f"{1e3 * value:.3g} ms"


def _times(spread: Spread) -> list[str]:
    ratio = "-" if spread.ratio is None else f"{spread.ratio:,.2f}"
    return [*(_seconds(spread.to_share(share)) for share in (0.5, 0.99, 1)), _seconds(spread.bound), ratio]


def _show(scenario: Scenario, result: Result, schemes: list[Scheme]) -> None:
    named = [
        (f"patch {number}", spread)
        for number, spread in enumerate(result.patches, 1 + scenario.warm_up)
        if spread.nodes
    ]
    if result.newcomers:
        named.append(("newcomers", result.newcomers))
    rows = [[name, f"{len(it.seconds)} of {it.nodes}", *_times(it)] for name, it in named]
    say("")
    output.show(output.table_of(["time to", "nodes", "half", "99%", "all", "bound", "ratio"], rows))
    say("")
    say(f"Copies sent by the source: {result.source_copies:.2f}")
    if result.region_copies:
        entered = ", ".join(f"{output.printable(name)} {copies:.2f}" for name, copies in result.region_copies.items())
        say(f"Copies that entered each region: {entered}")
    say(f"Retransmissions: {result.retransmissions:,}")
    share = result.wasted_bytes / max(result.received_bytes, 1)
    say(f"Wasted on duplicates and control: {size(result.wasted_bytes)}, {share:.1%} of the bytes received")
    if not schemes:
        say("No patch was timed, since no node held a version when one came.")
    elif len(schemes) > 1 or scenario.step is not None:
        _show_schemes(schemes, scenario.step)


def _show_schemes(schemes: list[Scheme], step: float | None) -> None:
    """Prints what each way of spreading the weights costs, and with a `step`, what that does to a training run."""
    headings = ["scheme", "each node gets", "all nodes"]
    rows = [[scheme.name, size(scheme.size), _seconds(scheme.spread.to_share(1))] for scheme in schemes]
    if step is not None:
        headings += ["staleness", "time waiting"]
        for row, scheme in zip(rows, schemes, strict=True):
            staleness = scheme.staleness(step)
            waiting = scheme.waiting_share(step)
            row += ["-", "-"] if staleness is None else [f"{staleness:,.2f} steps", f"{waiting:.1%}"]
    say("")
    output.show(output.table_of(headings, rows))
    say("")
    if step is None:
        say("Give --step-s to see what each does to a training run.")
    else:
        say(f"With a step of {_seconds(step)}. Staleness: if the trainer never waits. Above 1, nodes fall behind.")
        say("Time waiting: the share of the run, if the trainer waits for every node after each step.")


def _explain_stragglers(result: Result) -> None:
    for reason in dict.fromkeys(result.left.values()):
        names = [name for name, why in result.left.items() if why == reason]
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        complain(f"{', '.join(names[:_NAMES_SHOWN])}{more}: {reason}")


def _spread_json(spread: Spread) -> dict[str, Any]:
    times = {f"{name}_s": spread.to_share(share) for name, share in [("p50", 0.5), ("p99", 0.99), ("last", 1)]}
    counts = {"nodes": spread.nodes, "converged": len(spread.seconds)}
    return counts | times | {"bound_s": spread.bound, "ratio": spread.ratio}


def _as_json(scenario: Scenario, result: Result, schemes: list[Scheme]) -> dict[str, Any]:
    step = scenario.step
    return {
        "scenario": scenario.name,
        "seed": scenario.seed,
        "patch_bytes": scenario.patch,
        **_spread_json(result.worst),
        "source_copies": result.source_copies,
        "region_copies": result.region_copies,
        "retransmissions": result.retransmissions,
        "received_bytes": result.received_bytes,
        "wasted_bytes": result.wasted_bytes,
        "patches": list(map(_spread_json, result.patches)),
        "newcomers": result.newcomers and _spread_json(result.newcomers),
        "left": result.left,
        "step_s": step,
        "schemes": [
            {"id": scheme.id, "name": scheme.name, "bytes": scheme.size, "last_s": scheme.spread.to_share(1)}
            | {"staleness_steps": step and scheme.staleness(step), "waiting_share": step and scheme.waiting_share(step)}
            for scheme in schemes
        ],
    }
