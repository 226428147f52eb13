from p2psync.bounded import BoundedDict


def filled(keys, limit, on_evict=None):
    entries = BoundedDict(limit, on_evict)
    for key in keys:
        entries[key] = key.upper()
    return entries


def test_the_oldest_entry_is_evicted():
    assert list(filled("abcd", 3)) == ["b", "c", "d"]


def test_only_move_to_end_renews_an_entry():
    entries = filled("abc", 3)
    entries["a"] = entries["a"] + "!"
    entries.move_to_end("b")
    entries["d"] = "D"
    assert list(entries) == ["c", "b", "d"]


def test_every_way_of_adding_keeps_the_limit():
    entries = filled("ab", 2)
    entries.setdefault("c", "C")
    assert list(entries) == ["b", "c"]
    entries.update(d="D")
    assert list(entries) == ["c", "d"]
    entries |= {"e": "E"}
    assert list(entries) == ["d", "e"]


def test_on_evict_gets_evicted_entries_and_no_others():
    evicted = []
    entries = filled("abc", 2, lambda key, value: evicted.append((key, value)))
    entries.pop("b")
    entries["d"] = "D"
    entries.clear()
    assert evicted == [("a", "A")]
