"""Limits are read from folders laid out as the kernel lays out /proc and /sys/fs/cgroup."""

import math

from libai.native import cgroup

GIB = 1 << 30


def lay_out(root, memberships, mounts, files):
    """`mounts` has the branch, folder, type and options of each mount."""
    lines = [
        f"36 27 0:32 {branch} {root}/{folder} rw shared:9 - {kind} none {options}"
        for branch, folder, kind, options in mounts
    ]
    for name, text in {"cgroup": memberships, "mountinfo": "\n".join(lines), **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_the_tightest_limit_above_a_nested_group_counts(tmp_path):
    files = {
        "c g/slurm/memory.max": 64 * GIB,
        "c g/slurm/memory.stat": f"anon {10 * GIB}",
        "c g/slurm/cpu.max": "800000 100000",
        "c g/slurm/job_7/memory.max": 8 * GIB,
        "c g/slurm/job_7/memory.stat": f"anon {2 * GIB}\nfile {5 * GIB}\nshmem {GIB}",
        "c g/slurm/job_7/cpu.max": "250000 100000",
        "c g/slurm/job_7/step/memory.max": "max",
        "c g/slurm/job_7/step/memory.stat": "anon 5",
        "c g/slurm/job_7/step/memory.events": "oom 4\noom_kill 3",
        "c g/slurm/job_7/step/cpu.max": "max 100000",
        "c g/slurm/job_8/cpu.max": "100000 100000",
    }
    proc = lay_out(tmp_path, "0::/slurm/job_7/step", [("/", r"c\040g", "cgroup2", "rw")], files)
    assert cgroup.memory_limit(proc) == (8 * GIB, 5 * GIB)
    assert (cgroup.cpu_quota(proc), cgroup.out_of_memory_kills(proc)) == (2.5, 3)


def test_version_1_in_a_container_that_sees_only_its_own_branch(tmp_path):
    mounts = [
        ("/docker/abc", "memory", "cgroup", "rw,memory"),
        ("/docker/abc", "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
        ("/", "cpuset", "cgroup", "rw,cpuset"),
        ("/", "unified", "cgroup2", "rw"),
    ]
    files = {
        "memory/memory.stat": f"hierarchical_memory_limit {4 * GIB}\nrss 1\ntotal_rss {GIB}\ntotal_cache {GIB}",
        "memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 1",
        "cpu,cpuacct/cpu.cfs_quota_us": 300000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/inner/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/inner/cpu.cfs_period_us": 100000,
    }
    memberships = "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc/inner\n0::/"
    proc = lay_out(tmp_path, memberships, mounts, files)
    assert cgroup.memory_limit(proc) == (4 * GIB, 3 * GIB)
    assert (cgroup.cpu_quota(proc), cgroup.out_of_memory_kills(proc)) == (3, 1)


def test_without_limits_or_without_cgroups(tmp_path):
    files = {"memory/memory.stat": "hierarchical_memory_limit 9223372036854771712\ntotal_rss 1"}
    unlimited = lay_out(tmp_path, "4:memory:/", [("/", "memory", "cgroup", "rw,memory")], files)
    for proc in unlimited, tmp_path / "absent":
        assert (cgroup.memory_limit(proc), cgroup.cpu_quota(proc)) == (None, math.inf)
