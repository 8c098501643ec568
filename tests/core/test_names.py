"""The names of weight shards and cache snapshot files."""

from hypothesis import given
from hypothesis import strategies as st

from kvspan.core.names import FileName, cache_owner, parse_file_name, weights_owner
from kvspan.core.parallel import ParallelConfig

SIZES = st.sampled_from([1, 2, 4, 11])


@st.composite
def parallel_configs(draw):
    tp = draw(SIZES)
    dcp = draw(st.sampled_from([n for n in range(1, tp + 1) if tp % n == 0]))
    return ParallelConfig(12, tp=tp, pp=draw(SIZES), dcp=dcp)


REPLICAS = st.sets(st.integers(0, 11), min_size=1, max_size=3)
ROLES = st.tuples(st.sampled_from(["prefill", "decode"]), REPLICAS, parallel_configs())


@given(st.lists(ROLES, min_size=1, max_size=4), st.integers(0, 1000), st.booleans())
def test_no_two_writers_share_a_name(roles, generation, temporary):
    """`roles` stands for the roles of all deployments that ever wrote to one folder."""
    owners = {}
    for role, replicas, parallel in roles:
        for rank_info in parallel.rank_infos():
            owners["weights", parallel.tp, parallel.pp, rank_info.rank] = weights_owner(rank_info)
            assert ("-tp" in weights_owner(rank_info)) == (parallel.tp > 1)
            for replica in replicas:
                owners["cache", role, replica, rank_info] = cache_owner(role, replica, rank_info)
    names = {writer: FileName(owner, generation, temporary) for writer, owner in owners.items()}
    assert len({str(name) for name in names.values()}) == len(names)
    for (kind, *_), name in names.items():
        assert parse_file_name(str(name)) == name and name.kind == kind and "None" not in str(name)


def test_the_names_are_pinned():
    rank_info = ParallelConfig(8, tp=4, pp=2, dcp=2).rank_info(7)
    assert weights_owner(ParallelConfig(8).rank_info(0)) == "weights-pp0of1"
    assert str(FileName(weights_owner(rank_info), 3)) == "weights-pp1of2-tp3of4-g3.safetensors"
    assert (
        str(FileName(cache_owner("decode", 5, rank_info), 10, temporary=True))
        == "cache-decode-dp5-pp1of2-tp3of4-dcp1of2-g10.safetensors.tmp"
    )


def test_other_files_are_not_recognised():
    good = "weights-pp0of1-g1.safetensors"
    for name in (
        "model.safetensors",
        "weights.safetensors",
        f"old-{good}",
        f"{good}.bak",
        f"{good}\n",
        good.replace("g1", "g01"),
        good.replace("-g1", "-tpNone-g1"),
    ):
        assert parse_file_name(name) is None
