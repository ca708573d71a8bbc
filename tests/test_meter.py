import inspect
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support import SUBGROUP, on

import spkit
from spkit.meter.meter import Call
from spkit.meter.watch import UnknownCollective
from spkit.meter.wire import bytes_written

pytestmark = pytest.mark.quick
N = 4 * 12 * 2**15  # bytes of the tensor that each call gets


def like(x, count):
    return [torch.empty_like(x) for _ in range(count)]


@torch.library.custom_op("spkit_tests::hidden_all_reduce", mutates_args=())
def hidden_all_reduce(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(total := x.clone())
    return total


def through_dtensor(x):
    from torch.distributed.tensor import DeviceMesh, DTensor, Partial

    return DTensor.from_local(x, DeviceMesh.from_group(dist.group.WORLD, "cpu"), [Partial()]).exp().to_local() + 0


def ring(x):
    rank = dist.get_rank()
    operations = [dist.P2POp(dist.isend, x, (rank + 1) % 4), dist.P2POp(dist.irecv, x.clone(), (rank - 1) % 4)]
    for work in dist.batch_isend_irecv(operations):
        work.wait()


# The call, each rank's bytes in units of N, and whether gloo's own algorithm is that ideal.
CALLS = {
    "all_reduce": (lambda x: dist.all_reduce(x), [1.5] * 4, True),
    "async": (lambda x: dist.all_reduce(x, async_op=True).wait(), [1.5] * 4, True),
    "all_gather": (lambda x: dist.all_gather(like(x, 4), x), [3] * 4, True),
    "broadcast": (lambda x: dist.broadcast(x, 2), [0, 0, 3, 0], True),
    "all_to_all": (lambda x: dist.all_to_all_single(x.clone(), x), [0.75] * 4, True),
    "gather": (lambda x: dist.gather(x, like(x, 4) if dist.get_rank() == 1 else None, 1), [1, 0, 1, 1], True),
    "scatter": (lambda x: dist.scatter(x, like(x, 4) if dist.get_rank() == 1 else None, 1), [0, 3, 0, 0], True),
    "reduce": (lambda x: dist.reduce(x, 0), [0, 1, 1, 1], False),
    "reduce_scatter": (lambda x: dist.reduce_scatter_tensor(x.clone(), x.repeat(4)), [3] * 4, False),
    "send": (ring, [1] * 4, True),
    "barrier": (lambda x: dist.barrier(), [0] * 4, False),
    "functional all_reduce": (lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 0, [1.5] * 4, True),
    "functional all_to_all": (
        lambda x: functional.all_to_all_single(x, None, None, dist.group.WORLD) + 0,
        [0.75] * 4,
        True,
    ),
    "custom operator": (hidden_all_reduce, [1.5] * 4, True),
    "backward": (lambda x: spkit.reduce_scatter(x.requires_grad_()).sum().backward(), [1.5] * 4, True),
}


def _count(name):
    x, before = torch.ones(N // 4), bytes_written()
    with spkit.Meter() as outer, spkit.Meter() as meter:
        CALLS[name][0](x)
    dist.barrier()
    assert outer.calls == meter.calls and meter.calls and meter.complete
    return meter.bytes_sent, bytes_written() - before


@pytest.mark.parametrize("name", CALLS)
def test_every_collective_is_counted(gloo, name):
    metered, wire = zip(*gloo.run(_count, name))
    assert list(metered) == [units * N for units in CALLS[name][1]]
    if CALLS[name][2]:
        assert sum(wire) == pytest.approx(sum(metered), rel=0.01)


def test_a_dtensors_own_communication_is_counted(gloo):
    def fn():
        with spkit.Meter() as meter:
            through_dtensor(torch.ones(16))
        return meter.bytes_sent

    assert all(gloo.run(fn))


def test_traffic_is_by_global_rank_and_remainders_go_low(gloo):
    def fn(rank, group):
        with spkit.Meter() as meter:
            dist.all_to_all_single(torch.empty(3 * rank), torch.ones(3), [rank] * 3, [0, 1, 2], group=group)
        with spkit.Meter() as reduced:
            dist.all_reduce(torch.ones(1), group=group)
        return meter, reduced.bytes_sent

    meters, reduced = zip(*on(gloo, SUBGROUP, fn))
    assert [meter.bytes_to for meter in meters] == [{2: 4, 3: 8}, {3: 8}, {2: 4}]
    assert reduced == (6, 5, 5)


def test_calls_name_their_line_and_are_shown_by_it(gloo):
    def fn(rank, group):
        x, line = torch.ones(2, 3, requires_grad=True), inspect.currentframe().f_lineno
        with spkit.Meter() as meter:
            for _ in range(2):
                gathered = spkit.all_gather(x, 6, group=group)
            gathered.sum().backward()
        return meter, line

    meter, line = on(gloo, SUBGROUP, fn)[0]
    first, _, last = meter.calls
    assert first == Call("all_gather", "float32", {2: 24, 3: 24}, "", (6,), (1, 2, 3), "forward", __file__, line + 3)
    assert (last.phase, last.line) == ("backward", line + 4)
    assert [(total.calls, total.bytes_sent) for total in meter.calls.by_line().values()] == [(2, 96), (1, 48)]
    assert all(text in meter.calls._repr_html_() for text in (f"test_meter.py:{line + 3}", ">1-3<", ">96<"))


def test_only_the_first_of_nested_meters_wraps_torchs_methods():
    with spkit.Meter():
        wrapped = vars(dist.ProcessGroup)["allreduce"]
        with spkit.Meter():
            assert vars(dist.ProcessGroup)["allreduce"] is wrapped
        assert vars(dist.ProcessGroup)["allreduce"] is wrapped


def test_collectives_in_callbacks_and_other_threads_are_counted(gloo):
    def fn():
        x, native = torch.ones(N // 4), vars(dist.ProcessGroup)["allreduce"]
        with spkit.Meter() as outer, spkit.Meter() as meter:
            first = dist.all_reduce(x, async_op=True).get_future()
            first.then(lambda _: dist.all_reduce(x, async_op=True)).wait().wait()
            thread = threading.Thread(target=dist.all_reduce, args=(x,))
            thread.start()
            thread.join()
        assert vars(dist.ProcessGroup)["allreduce"] is native and meter.complete
        return outer.bytes_sent, meter.bytes_sent

    assert gloo.run(fn) == [(4.5 * N, 4.5 * N)] * 4


def test_powersgd_is_counted_as_the_sockets_count_it(gloo):
    def fn():
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as hooks

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024))
        model.register_comm_hook(hooks.PowerSGDState(None, 64, start_powerSGD_iter=2), hooks.powerSGD_hook)
        for _ in range(4):
            dist.barrier()
            before = bytes_written()
            with spkit.Meter() as meter:
                model(torch.randn(4, 1024)).sum().backward()
        dist.barrier()
        return meter.bytes_sent, bytes_written() - before

    metered, wire = map(sum, zip(*gloo.run(fn)))
    assert metered == 6 * 4 * (2 * 1024 * 64 + 1024) == pytest.approx(wire, rel=0.02)


def test_a_call_that_the_meter_cannot_see_makes_its_count_incomplete(gloo):
    def fn():
        thread = threading.Thread(target=lambda: functional.all_reduce(torch.ones(4), "sum", dist.group.WORLD) + 0)
        with pytest.warns(RuntimeWarning, match="incomplete: 1 call"), spkit.Meter() as meter:
            if torch.__version__ >= "2.8":  # seen, and numbered more than once by gloo, which did not have it before
                dist.reduce_scatter(torch.ones(4), [torch.ones(4)] * 4)
            thread.start()
            thread.join()
        return meter

    meter = gloo.run(fn)[0]
    assert not meter.complete and meter.calls_missed == 1 and "incomplete" in repr(meter) + meter._repr_html_()


def test_a_parameter_is_a_plain_tensor_and_a_sparse_one_is_named(gloo):
    def fn():
        with spkit.Meter(), pytest.raises(UnknownCollective, match="sparse"):
            torch.nn.Parameter(torch.ones(1)).detach()
            dist.all_reduce(torch.eye(2).to_sparse())

    gloo.run(fn)


def test_an_unknown_collective_is_an_error():
    with torch.library._scoped_library("c10d", "FRAGMENT") as library:
        library.define("gossip(Tensor x) -> Tensor")
        library.impl("gossip", torch.clone, "CPU")
        with spkit.Meter(), pytest.raises(UnknownCollective, match="gossip"):
            torch.ops.c10d.gossip(torch.ones(1))

    @torch.library.custom_op("spkit_tests::mm_all_reduce", mutates_args=())
    def fused(x: torch.Tensor, hcom: str) -> torch.Tensor:
        return x.clone()

    with spkit.Meter(), pytest.raises(UnknownCollective, match="mm_all_reduce"):
        fused(torch.ones(1), "group")
