"""The memory check, on cgroup trees as each kind of host lays them out."""

import pytest

from p2psync.errors import NoRoomError
from p2psync.system import cgroups, memory

NO_LIMIT = {"cgroup2": "max", "cgroup": 9223372036854771712}


def lay_out(folder, monkeypatch, kind, own, limits, top="/"):
    """`limits` has a limit, or None, and the bytes in use for each folder under the mount."""
    mount = folder / "cgroup fs"
    for path, (limit, used) in limits.items():
        cgroup = mount / path
        cgroup.mkdir(parents=True, exist_ok=True)
        if kind == "cgroup2":
            (cgroup / "memory.max").write_text(f"{limit or NO_LIMIT[kind]}\n")
            (cgroup / "memory.stat").write_text(f"anon {used - 100}\nfile 3000\nshmem 100\n")
        else:
            (cgroup / "memory.limit_in_bytes").write_text(f"{limit or NO_LIMIT[kind]}\n")
            (cgroup / "memory.stat").write_text(f"rss 0\ntotal_cache 3000\ntotal_rss {used - 100}\ntotal_shmem 100\n")
    membership = f"0::{own}\n" if kind == "cgroup2" else f"5:cpu:/elsewhere\n4:hugetlb,memory:{own}\n0::/\n"
    (folder / "cgroup").write_text(membership)
    place = " ".join(str(path).replace("\\", r"\134").replace(" ", r"\040") for path in (top, mount))
    mounts = f"22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n30 22 0:26 {place} rw shared:4 - {kind} {kind} rw\n"
    (folder / "mountinfo").write_text(mounts)
    monkeypatch.setattr(cgroups, "PROCESS", folder)


@pytest.mark.parametrize("kind", ["cgroup", "cgroup2"])
@pytest.mark.parametrize(
    ("own", "top", "limits", "room"),
    [
        pytest.param("/", "/", {".": (5000, 1500)}, 3500, id="a container with a namespace"),
        pytest.param(r"/a\x2db/c", r"/a\x2db/c", {".": (5000, 1500)}, 3500, id="a container without one"),
        pytest.param("/s/a:b.service", "/", {"s": (None, 900), "s/a:b.service": (5000, 500)}, 4500, id="systemd"),
        pytest.param("/job/step/task", "/", {"job": (5000, 2000), "job/step/task": (None, 100)}, 3000, id="Slurm"),
        pytest.param("/job/a", "/", {"job": (9000, 8000), "job/a": (5000, 100)}, 1000, id="a crowded parent"),
        pytest.param("/job/a", "/", {"job/a": (5000, 100), "job/b": (200, 100)}, 4900, id="another's limit"),
        pytest.param("/job", "/", {"job": (5000, 6000)}, 0, id="over the limit"),
    ],
)
def test_the_tightest_limit_at_or_above_the_process_counts(tmp_path, monkeypatch, kind, own, top, limits, room):
    lay_out(tmp_path, monkeypatch, kind, own, limits, top)
    assert memory.available_memory() == room
    with pytest.raises(NoRoomError):
        memory.require_memory(room + 1)


def test_without_a_limit_or_without_cgroups_the_hosts_memory_counts(tmp_path, monkeypatch):
    lay_out(tmp_path, monkeypatch, "cgroup2", "/a", {"a": (None, 100)})
    assert memory.available_memory() > 10**6
    (tmp_path / "cgroup").unlink()
    assert memory.available_memory() > 10**6
