"""`spkit.load_profile`, on small files in the form that torch_npu's profiler writes."""

import json

import pytest

import spkit


def operation(start_us, **megabytes):
    sizes = dict.fromkeys(("RDMA", "HCCS", "PCIE", "SIO"), 0) | megabytes
    sizes["SDMA"] = sizes["HCCS"] + sizes["PCIE"] + sizes["SIO"]
    return {
        "Communication Time Info": {"Start Timestamp(us)": start_us, "Elapse Time(ms)": 2.5, "Wait Time(ms)": 2},
        "Communication Bandwidth Info": {link: {"Transit Size(MB)": size} for link, size in sizes.items()},
    }


def write_rank(folder, rank, collectives, sends=()):
    (output := folder / f"node_{9 - rank}_ascend_pt" / "ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
    (output.parent / f"profiler_info_{rank}.json").write_text("{}")
    if collectives is not None:
        step = {"p2p": dict(sends), "collective": collectives | {"Total Op Info": operation(0, HCCS=99)}}
        (output / "communication.json").write_text(json.dumps({"step3": step}))
    return output / "communication.json"


def test_a_folder_of_ranks_and_one_ranks_file(tmp_path):
    collectives = {"hcom_allReduce__586_0_1@77": operation(30, HCCS=28.647232000000002, RDMA=1)}
    collectives["hcom_alltoallv__586_1_1@77"] = operation(10, PCIE=8e-06)
    files = [write_rank(tmp_path, rank, collectives, {"hcom_receive__1_0_1@5": operation(20)}) for rank in (0, 1)]
    table = spkit.load_profile(tmp_path)
    assert table[["rank", "step", "collective", "bytes_sent", "link", "time_ms"]].values.tolist() == [
        [rank, 3, *row, 2.5]
        for rank in (0, 1)
        for row in (("all_to_all", 8, "PCIE"), ("recv", 0, ""), ("all_reduce", 29_647_232, "RDMA+HCCS"))
    ]
    assert table.bytes_rdma.sum() == 2_000_000
    assert spkit.load_profile(str(files[1])).equals(table[table["rank"] == 1].reset_index(drop=True))


def test_a_linked_rank_is_read_once_and_jupyters_copies_are_not(tmp_path):
    collectives, profile = {"hcom_allReduce__1_0_1@7": operation(0, HCCS=1)}, tmp_path / "profile"
    first, second = (
        write_rank(folder, rank, collectives).parents[1] for rank, folder in enumerate((profile, tmp_path))
    )
    for name, target in {"linked": second, "latest": first, "loop": profile}.items():
        (profile / name).symlink_to(target)
    (first / ".ipynb_checkpoints").mkdir()
    (first / ".ipynb_checkpoints" / "profiler_info_0-checkpoint.json").write_text("{}")
    assert spkit.load_profile(profile)["rank"].tolist() == [0, 1]
    second.rename(tmp_path / "gone")
    with pytest.raises(ValueError, match="linked is a broken link"):
        spkit.load_profile(profile)


def test_level_0_is_told_what_to_do(tmp_path):
    write_rank(tmp_path / "one of two", 0, {"hcom_allReduce__1_0_1@7": operation(0, HCCS=1)})
    without_file = write_rank(tmp_path / "one of two", 1, None)
    without_sizes = write_rank(tmp_path, 0, {"hcom_allReduce__1_0_1@7": operation(0)})
    for path in (tmp_path / "one of two", without_file.parent, without_sizes):
        with pytest.raises(ValueError, match=r"level 0.*ProfilerLevel\.Level1"):
            spkit.load_profile(path)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a,b\n1,2",
        "[]",
        '{"traceEvents": []}',
        '{"step": {"p2p": {}, "collective": {"allreduce-top1@7": {"0-1": {}}}}}',
    ],
)
def test_what_is_not_a_profile(tmp_path, text):
    (tmp_path / "file.json").write_text(text)
    with pytest.raises(ValueError, match=r"is not the communication\.json.*Pass that file"):
        spkit.load_profile(tmp_path / "file.json")
    with pytest.raises(ValueError, match=r"has no communication\.json"):
        spkit.load_profile(tmp_path)
