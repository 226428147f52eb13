"""From a scenario's name or file, and the flags, to a `Scenario`. docs/simulation.md lists the keys."""

import os
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from p2psync.codec.limits import SEGMENT_BYTES
from p2psync.errors import ScenarioError
from p2psync.options.toml_files import Parser, read_toml, suggestion
from p2psync.simulator.keys import (
    DISTANCE_KEYS,
    GROUP_KEYS,
    LINK_KEYS,
    MAX_MODEL_BYTES,
    MAX_NODES,
    REGION_KEYS,
    RUN_KEYS,
    SOURCE_KEYS,
)
from p2psync.simulator.scenario import Group, Scenario, SharedLink

_DEFAULT_NODES = 20
_PATCHES_IN_A_MODEL = 100
_HALF = 0.5 + 1e-9  # rounds a half up, even one that floats have made a hair less
_TABLES = ("source", "group", "distance", "region")


def shipped() -> dict[str, Path]:
    """Lists the scenarios by name. A wheel has them inside the package, and a checkout beside it."""
    here = Path(__file__).parent
    folder = here / "scenarios" if (here / "scenarios").is_dir() else here.parents[1] / "simulations"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def load_scenario(name: str | None = None, overrides: Mapping[str, Any] | None = None) -> Scenario:
    """Reads a scenario from a file, or a shipped one by its name, or makes the default one.

    `overrides` are parsed values of top-level keys. One for a link holds for every node.
    """
    if name is None:
        return _build("default", {}, overrides or {})
    path = Path(os.path.expanduser(name))
    if not path.exists() or path.is_dir():
        if name.removesuffix(".toml") not in shipped():
            known = f"{suggestion(name, shipped())}The shipped ones are {', '.join(shipped())}"
            raise ScenarioError(f"{name!r} is neither a file nor a scenario. {known}")
        path = shipped()[name.removesuffix(".toml")]
    document = read_toml(path, ScenarioError, 'rtt = "80 ms"')
    try:
        return _build(path.stem, document, overrides or {})
    except ScenarioError as error:
        raise ScenarioError(f"{path}: {error}") from error


def _build(name: str, document: dict[str, Any], overrides: Mapping[str, Any]) -> Scenario:
    plain = {key: value for key, value in document.items() if key not in _TABLES}
    top = _parse(plain, RUN_KEYS | LINK_KEYS, "", also_allowed=_TABLES)
    nodes = top.pop("nodes", None)
    top |= {key: value for key, value in overrides.items() if key != "nodes"}
    common = Group(**{key: top.pop(key) for key in LINK_KEYS if key in top})
    forced = {key: value for key, value in overrides.items() if key in LINK_KEYS}
    source = replace(common, name="source", **_parse(document.get("source", {}), SOURCE_KEYS, "[source]") | forced)
    tables = [
        {"name": f"group {number}"} | _parse(table, GROUP_KEYS, f"[[group]] {number}") | forced
        for number, table in enumerate(_array(document, "group"), 1)
    ]
    groups = _groups(common, tables, nodes, overrides.get("nodes"))
    if "model" in top:
        top.setdefault("patch", max(top["model"] // _PATCHES_IN_A_MODEL, 1))
    top.setdefault("patch", Scenario.patch)
    top.setdefault("model", min(top["patch"] * _PATCHES_IN_A_MODEL, MAX_MODEL_BYTES))
    regions = _regions(document, [source, *groups])
    distances = _distances(document, regions)
    top["shared_links"] = _shared_links(document, regions)
    scenario = Scenario(name, source=source, groups=groups, distances={} if "rtt" in forced else distances, **top)
    _check_run(scenario)
    return scenario


def _check_run(scenario: Scenario) -> None:
    if scenario.patch > scenario.model:
        raise ScenarioError(f"'patch' must be at most 'model', which is {scenario.model / 1e6:,g} MB")
    most = max(scenario.source.count, *(group.parts for group in scenario.groups))
    if scenario.has_shares and scenario.model < most * SEGMENT_BYTES:
        raise ScenarioError(f"'model' must have at least 1 MiB for each of {most} parts")
    if scenario.source.count > 1 and scenario.source.nat and scenario.source.region not in scenario.shared_links:
        raise ScenarioError("a source with several hosts behind NAT needs a [[region]], in which they reach each other")
    if scenario.patches > 1 and scenario.step is None:
        raise ScenarioError("'patches' above 1 needs 'step', the time between them, like \"60 s\"")
    if scenario.patches == 1 and any(group.lifetime for group in scenario.groups):
        raise ScenarioError("'lifetime' needs 'patches' above 1: nodes are replaced between the first and the last")
    if scenario.warm_up >= scenario.patches:
        raise ScenarioError(f"'warm_up' must be less than 'patches', which is {scenario.patches}")


def _parse(table: object, keys: dict[str, Parser], where: str, also_allowed: Iterable[str] = ()) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ScenarioError(f"{where} must be a table, written as that heading with its keys below it")
    parsed = {}
    place = f" in {where}" if where else ""
    for key, value in table.items():
        if key not in keys:
            allowed = [*keys, *also_allowed]
            hint = "It belongs above the first heading. " if key in RUN_KEYS else suggestion(key, allowed)
            raise ScenarioError(f"there is no key {key!r}{place}. {hint}The keys there are {', '.join(allowed)}")
        try:
            parsed[key] = keys[key](value)
        except ValueError as allowed_values:
            raise ScenarioError(f"{key!r}{place} must be {allowed_values}; {value!r} is not") from None
    return parsed


def _array(document: dict[str, Any], key: str) -> list[object]:
    tables = document.get(key, [])
    if not isinstance(tables, list):
        raise ScenarioError(f"{key!r} must be written as [[{key}]], with two brackets, once for each")
    return tables


def _groups(common: Group, tables: list[dict[str, Any]], nodes: int | None, scale_to: int | None) -> tuple[Group, ...]:
    """Gives each group its count. Nodes that no group claims get the top-level links."""
    for table in tables:
        _check_group(table)
    counted = sum(table.get("count", 0) for table in tables)
    has_shares = any("share" in table for table in tables)
    if nodes is None:
        nodes = counted if tables and not has_shares else max(_DEFAULT_NODES, counted)
    if not 0 < nodes <= MAX_NODES:
        raise ScenarioError(f"each group's 'count' must add up to a number from 1 to {MAX_NODES:,}")
    shares = [table.pop("share") if "share" in table else table.pop("count") / nodes for table in tables]
    if sum(shares) > 1 + 1e-9:
        raise ScenarioError(f"each group's 'count' and 'share' must add up to at most 'nodes', which is {nodes}")
    groups = []
    claimed = 0.0
    nodes = scale_to or nodes
    for table, share in zip(tables, shares, strict=True):
        before = claimed
        claimed += share * nodes  # rounding the sums keeps the total right
        groups.append(replace(common, count=int(claimed + _HALF) - int(before + _HALF), **table))
        if share and not groups[-1].count:
            raise ScenarioError(f"the group {table['name']!r} would get none of the {nodes} nodes: give more 'nodes'")
    groups.append(replace(common, count=nodes - sum(group.count for group in groups)))
    if not any(group.count and group.behaviour == "honest" and group.vanishes is None for group in groups):
        raise ScenarioError("at least one node must stay to be timed: with 'behaviour' honest, and no 'vanishes'")
    return tuple(group for group in groups if group.count)


def _check_group(table: dict[str, Any]) -> None:
    where = f"the group {table['name']!r}"
    if ("count" in table) == ("share" in table):
        raise ScenarioError(f"{where} needs either 'count' or 'share'")
    if "cut_until" in table and not table.get("cut_from", float("inf")) < table["cut_until"]:
        raise ScenarioError(f"'cut_until' in {where} must come after a 'cut_from'")
    if "vanishes" in table and ("lifetime" in table or table["vanishes"] <= table.get("joins", -1)):
        raise ScenarioError(f"'vanishes' in {where} must come after 'joins', and cannot go with 'lifetime'")


def _regions(document: dict[str, Any], groups: list[Group]) -> set[str]:
    named = {table.get("region", "") for table in document.get("group", [])} | {group.region for group in groups}
    _check_spellings(sorted(filter(None, named)))
    return named


def _shared_links(document: dict[str, Any], regions: set[str]) -> dict[str, SharedLink]:
    links = {}
    for number, table in enumerate(_array(document, "region"), 1):
        where = f"[[region]] {number}"
        parsed = _parse(table, REGION_KEYS, where)
        name = parsed.pop("name", "")
        if not name or name not in regions:
            named = ", ".join(sorted(filter(None, regions))) or "none"
            raise ScenarioError(f"'name' in {where} must be a group's or the source's region. Those are: {named}")
        if name in links:
            raise ScenarioError(f"{where} is the second for {name!r}: a region has one shared link")
        links[name] = SharedLink(**parsed)
    return links


def _distances(document: dict[str, Any], regions: set[str]) -> dict[frozenset[str], float]:
    distances = {}
    for number, table in enumerate(_array(document, "distance"), 1):
        where = f"[[distance]] {number}"
        parsed = _parse(table, DISTANCE_KEYS, where)
        if parsed.keys() != DISTANCE_KEYS.keys():
            raise ScenarioError(f"{where} needs both 'between' and 'rtt'")
        if unknown := parsed["between"] - regions:
            named = ", ".join(sorted(filter(None, regions))) or "none"
            raise ScenarioError(f"'between' in {where} names {min(unknown)!r}, but the regions are: {named}")
        distances[parsed["between"]] = parsed["rtt"]
    return distances


def _check_spellings(regions: list[str]) -> None:
    """A region that is spelled a second way would silently lose its distances."""
    spellings: dict[str, str] = {}
    for region in regions:
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", region).casefold()))
        if (other := spellings.setdefault(letters, region)) != region:
            raise ScenarioError(f"the regions {other!r} and {region!r} look like one: spell them the same")
