import subprocess
import sys
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from libai.errors import ConfigError
from libai.pipeline import (
    Action,
    Costs,
    Schedule,
    build_schedule,
    check_schedule,
    merged_order,
    order,
    register_schedule,
    schedules,
    simulate,
    stage_owners,
)

NAMES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "dualpipev"]


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@st.composite
def built(draw, max_ranks=16, max_micro_batches=64):
    name, ranks = draw(st.sampled_from(NAMES)), draw(st.integers(1, max_ranks))
    count = draw(st.integers(2 * ranks if name == "dualpipev" else 1, max_micro_batches))
    return build_schedule(name, ranks, count, draw(st.integers(1, 4)) if name == "interleaved" else 2)


def parse(text):
    return tuple(Action(word[1], int(word[0]), int(word[2])) for word in text.split())


def is_sound(schedule):
    """The checker's claim, proved another way: the right multiset of actions, in an acyclic graph."""
    listed = [action for row in schedule.actions for action in row]
    present, graph, needed = set(listed), TopologicalSorter(), []
    backward = lambda s, m: Action("I" if ("I", s, m) in present else "B", s, m)
    for s in range(schedule.stages):
        for m in range(schedule.micro_batches):
            chain = [("F", s, m), backward(s, m)] + [("W", s, m)] * (("I", s, m) in present)
            needed += chain
            for earlier, later in pairwise(chain):
                graph.add(later, earlier)
            if s > 0:
                graph.add(("F", s, m), ("F", s - 1, m))
                graph.add(backward(s - 1, m), backward(s, m))
    if sorted(listed) != sorted(needed):
        return False
    for rank, row in enumerate(schedule.actions):
        if any(schedule.owners[action.stage] != rank for action in row):
            return False
        for earlier, later in pairwise(row):
            graph.add(later, earlier)
    try:
        graph.prepare()
    except CycleError:
        return False
    return True


@seeded(60)
@given(built())
def test_built_in_schedules_are_sound(schedule):
    assert is_sound(schedule)


@pytest.mark.parametrize("name", NAMES)
def test_the_largest_promised_size_is_sound(name):
    assert is_sound(build_schedule(name, 16, 64))


@seeded(250)
@given(built(4, 8), st.sampled_from(["swap", "drop", "repeat", "give away", "rename"]), st.data())
def test_the_checker_agrees_with_the_reference_on_damaged_lists(schedule, damage, data):
    rows = [list(row) for row in schedule.actions]
    row = rows[data.draw(st.integers(0, len(rows) - 1))]
    i, j = (data.draw(st.integers(0, len(row) - 1)) for _ in "ij")
    if damage == "swap":
        row[i], row[j] = row[j], row[i]
    elif damage == "drop":
        del row[i]
    elif damage == "repeat":
        row.insert(j, row[i])
    elif damage == "give away":
        rows[0].insert(j, row.pop(i))
    else:
        row[i] = row[i]._replace(kind="FBIWf"[j % 5])
    damaged = replace(schedule, actions=tuple(map(tuple, rows)), paired=frozenset())
    if is_sound(damaged):
        check_schedule(damaged)
    else:
        with pytest.raises(ConfigError):
            check_schedule(damaged)


@pytest.mark.parametrize(
    "first, second, message",
    [
        ("0F0 0B0 0F1 0B1", "1F0 1F1 1B0 1B1", "deadlocks with rank 0 at 0B0, rank 1 at 1F1"),
        ("0F0 0F1 0B0 0I1", "1F0 1F1 1B0 1B1", "incomplete: stage 0 runs F, I for micro-batch 1"),
        ("0F0 0F1 0B0 0W0", "1F0 1F1 1B0 1B1", "0W0, but that chunk has had F, B"),
        ("0F0 0F1 0B0 0B1", "1B0 1F0 1F1 1B1", "1B0, but that chunk has had nothing"),
        ("0F0 1F0", "", "stage 1 belongs to rank 1"),
        ("0F2", "", "2 stages and 2 micro-batches"),
    ],
)
def test_faults_are_named(first, second, message):
    with pytest.raises(ConfigError, match=message):
        check_schedule(Schedule("mine", (0, 1), (parse(first), parse(second)), 2))


def test_the_published_dualpipev_list():
    schedule = build_schedule("dualpipev", 2, 4)
    assert schedule.owners == (0, 1, 1, 0)
    assert schedule.actions == (
        parse("0F0 0F1 0F2 3F0 3I0 3W0 3F1 0F3 3B1 3F2 0B0 3B2 3F3 0B1 3B3 0I2 0W2 0I3 0W3"),
        parse("1F0 2F0 1F1 2F1 1F2 2B0 2F2 1B0 1F3 2B1 2F3 1B1 2B2 1B2 2I3 1I3 2W3 1W3"),
    )


@pytest.mark.parametrize(
    "ranks, count, paired, idle, peak, apart",
    [(2, 4, 26, 2, 5, 25), (3, 6, 40, 4, 7, 38), (4, 8, 54, 6, 9, 51), (4, 10, 66, 6, 9, 63)],
)
def test_dualpipev_times(ranks, count, paired, idle, peak, apart):
    schedule, costs = build_schedule("dualpipev", ranks, count), Costs(2, 4, 2)  # two chunks of 1, 2, 1
    run = simulate(schedule, replace(costs, pair=6))
    assert (run.end_time, run.idle, run.peak_chunks) == (paired, (idle,) * ranks, (peak,) * ranks)
    assert simulate(schedule, costs).end_time == apart


@seeded(15)
@given(st.integers(1, 16), st.integers(0, 32), st.sampled_from([(1, 2, 1), (4, 9, 3), (6, 8, 2)]))
def test_published_bubbles_and_memory(ranks, extra, times):
    (f, b, w), count = times, 2 * ranks + extra
    expected = {
        "gpipe": (f + b, count),
        "1f1b": (f + b, ranks),
        "interleaved": ((f + b) / 2, None),
        "zero_bubble": (f + b - 2 * w, ranks),
    }
    if b - w == f:
        expected["dualpipev"] = ((f + b + b - 3 * w) / 2, ranks + 0.5)
    for name, (bubble, peak) in expected.items():
        run = simulate(build_schedule(name, ranks, count), Costs(f, b, w, pair=f + b))
        assert run.bubble == pytest.approx((ranks - 1) * bubble), name
        assert run.end_time == pytest.approx(count * (f + b) + run.bubble), name
        assert peak is None or max(run.peak_activations) == peak, name


def test_transfers_and_uneven_stages():
    schedule = build_schedule("gpipe", 2, 3)
    assert simulate(schedule, Costs(transfer=0.25)).end_time == 4 * 3 + 2 * 0.25
    assert simulate(schedule, Costs(transfer=0.25), blocking=True).end_time == 4 * 3 + 6 * 0.25
    assert simulate(schedule, Costs(stage_sizes=(1, 3))).end_time == 0.5 * 3 + 3 * 1.5 * 3


def assert_runnable(schedule, merged):
    for rank, row in enumerate(schedule.actions):
        assert tuple(a for a in merged if a.kind in "FBIW" and schedule.owners[a.stage] == rank) == row
    place = {(a.kind.replace("I", "B"), *a[1:]): index for index, a in enumerate(merged)}
    for s in range(1, schedule.stages):
        for m in range(schedule.micro_batches):
            assert place["F", s - 1, m] < place["f", s, m] < place["F", s, m]
            assert place["B", s, m] < place["g", s, m] < place["B", s - 1, m]
    transfers = 2 * (schedule.stages - 1) * schedule.micro_batches
    assert len(merged) == sum(map(len, schedule.actions)) + transfers


COSTS = st.builds(Costs, st.floats(0.1, 3), st.just(2), st.sampled_from([0, 0.7, 2]), st.floats(0, 1))


@seeded(25)
@given(st.one_of(built(3, 6), built()), COSTS)
def test_merged_orders_are_runnable_and_repeatable(schedule, costs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order, "_EFFORT", 30_000)  # the same search, ended sooner
        merged = merged_order(schedule, costs)
        assert schedule.ranks > 3 or merged == merged_order(schedule, costs)
    assert_runnable(schedule, merged)


def blocking_time(schedule, costs):
    """The longest path through the merged order, where a transfer is a step of both its ranks."""
    whole = {"F": costs.forward, "B": costs.backward, "I": costs.backward - costs.weight, "W": costs.weight}
    clocks, merged = [0] * schedule.ranks, merged_order(schedule, costs)
    assert_runnable(schedule, merged)
    for kind, stage, _ in merged:
        if kind in whole:
            clocks[schedule.owners[stage]] += whole[kind] * schedule.ranks / schedule.stages
        elif (a := schedule.owners[stage]) != (b := schedule.owners[stage - 1]):
            clocks[a] = clocks[b] = max(clocks[a], clocks[b]) + costs.transfer
    return max(clocks)


@pytest.mark.parametrize("costs", [Costs(), Costs(1, 2.1, 0.8, 0.03), Costs(1, 1.8, 0.7, 0.05)])
def test_split_schedules_beat_1f1b_with_blocking_transfers(costs):
    times = {}
    for name in ("1f1b", "zero_bubble", "dualpipev"):
        schedule = build_schedule(name, 2, 4)
        times[name] = blocking_time(schedule, costs)
        assert simulate(schedule, costs, blocking=True).end_time == pytest.approx(times[name])
    assert max(times["zero_bubble"], times["dualpipev"]) < 0.94 * times["1f1b"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("ranks, count", [(2, 8), (4, 40), (8, 16)])
def test_blocking_costs_nothing_beyond_the_published_bubble(name, ranks, count, monkeypatch):
    monkeypatch.setattr(order, "_EFFORT", 30_000)
    schedule = build_schedule(name, ranks, count)
    assert blocking_time(schedule, Costs()) <= simulate(schedule, Costs(pair=3)).end_time


def test_a_schedule_of_ones_own_by_name_and_by_import_path(tmp_path, monkeypatch):
    monkeypatch.setattr(schedules, "_recipes", dict(schedules._recipes))
    (tmp_path / "own_schedule.py").write_text(
        "from libai.pipeline import register_schedule\n"
        "@register_schedule('backwards', owners=lambda ranks, chunks: range(ranks)[::-1])\n"
        "def serial(rank, ranks, micro_batches, chunks):\n"
        "    return [(kind, ranks - 1 - rank, m) for m in range(micro_batches) for kind in 'FB']\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    by_path = build_schedule("own_schedule.serial", 3, 2)
    assert replace(by_path, name="backwards") == build_schedule("backwards", 3, 2)
    assert by_path.owners == (2, 1, 0)
    assert blocking_time(by_path, Costs()) == 3 * 2 * 3

    register_schedule("lazy")(lambda rank, *_: [("F", rank, 0)])
    with pytest.raises(ConfigError, match="lazy is incomplete"):
        build_schedule("lazy", 2, 1)
    register_schedule("crowded", owners=lambda ranks, chunks: [0, 0])(lambda *_: [])
    with pytest.raises(ConfigError, match="Each rank from 0 to 1 needs a stage"):
        stage_owners("crowded", 2)
    with pytest.raises(ConfigError, match="built-in"):
        register_schedule("1f1b")


@pytest.mark.parametrize(
    "arguments, message",
    [
        (("dualpipe", 2, 4), "gpipe, 1f1b, interleaved, zero_bubble, dualpipev"),
        (("dualpipev", 3, 5), "at least 6 micro-batches.*zero_bubble"),
        (("dualpipev", 2, 4, 3), "always has 2 chunk"),
        (("1f1b", 0, 4), "pipeline ranks"),
        (("1f1b", 2, 0), "micro-batches"),
        (("no_such_module.mine", 2, 4), "cannot be imported"),
    ],
)
def test_bad_requests(arguments, message):
    with pytest.raises(ConfigError, match=message):
        build_schedule(*arguments)


def test_schedules_need_no_oneflow():
    code = "import sys, libai.cli.schedule; sys.exit('oneflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
