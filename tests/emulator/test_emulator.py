"""The emulator runs correct kernels correctly, and catches each kind of wrong one."""

import math
import struct

import numpy as np
import pytest
import torch
from torch_mlir import ir

from emulator import DeadlockError, EmulatedKernel, EmulatorError, MemoryFaultError, lowered
from mlirfuse.backends.nvidia import hardware as gpu
from mlirfuse.ir.builders.control import carrying_loop, retried, when
from mlirfuse.ir.builders.memory import advance, load, stack_array, store
from mlirfuse.ir.builders.values import apply, build, constant
from mlirfuse.ir.context import mlir_context


def grid_size():
    return build("nvvm.read.ptx.sreg.nctaid.x", "i32", 1, [])


def emulated(body, dtypes=("ptr",), threads=1024):
    with mlir_context():
        module = ir.Module.create()
        with gpu.kernel_function(module, "kernel", dtypes, threads, 1) as arguments:
            body(*arguments)
        return EmulatedKernel(lowered(str(module)), "kernel")


def launch(kernel, *arrays, grid=1, threads=32, shared=0, cluster=1, cooperative=False):
    buffers = [(array.ctypes.data, array.nbytes) for array in arrays]
    arguments = b"".join(struct.pack("<Q", address) for address, _ in buffers)
    kernel.launch(grid, threads, shared, cluster, cooperative, arguments, buffers)


def run(body, *arrays, **geometry):
    launch(emulated(body, ["ptr"] * len(arrays)), *arrays, **geometry)
    return arrays[-1]


def own(pointer, dtype="i32", lanes=1):
    return advance(pointer, gpu.thread_id() * lanes, dtype)


def zeros(count):
    return np.zeros(count, np.int32)


def poll_until(pointer, value):
    def not_yet():
        gpu.pause()
        seen = gpu.load_relaxed(pointer, "i32")
        return seen < value, seen

    retried(not_yet, "i32")


def test_indices_and_scalar_arguments():
    def body(out, small, large, real):
        index = gpu.block_id() * 64 + gpu.thread_id()
        value = (index * grid_size() + small).to("f64") + large.to("f64") + real
        store(value, advance(out, index, "f64"))

    out = np.zeros(3 * 64)
    arguments = struct.pack("<Qiiqd", out.ctypes.data, -7, 99, 1 << 40, 0.5)
    emulated(body, ["ptr", "i32", "i64", "f64"]).launch(3, 64, 0, 1, False, arguments)
    assert (out == np.arange(3 * 64) * 3 - 7 + (1 << 40) + 0.5).all()


@pytest.mark.parametrize("lanes", [1, 3, 4])
@pytest.mark.parametrize("dtype", ["i1", "i8", "i16", "i32", "i64", "f32", "f64"])
def test_shuffles(dtype, lanes):
    stored = "i8" if dtype == "i1" else dtype

    def body(source, *outs):
        value = load(own(source, stored, lanes), stored, lanes).to(dtype)
        moved = [
            gpu.shuffle_xor(value, 5),
            gpu.shuffle_up(value, 3),
            gpu.shuffle_from(value, gpu.thread_id() * 7),
        ]
        for result, out in zip(moved, outs, strict=True):
            store(result.to(stored), own(out, stored, lanes))

    numpy_type = np.dtype(f"{stored[0]}{int(stored[1:]) // 8}")
    low, high = (0, 2) if dtype == "i1" else (-(1 << 62), 1 << 62)
    source = np.random.default_rng(0).integers(low, high, (2, 32, lanes)).astype(numpy_type)
    outs = [np.zeros_like(source) for _ in range(3)]
    run(body, source, *outs, threads=64)
    lane = np.arange(32)
    picks = [lane ^ 5, np.where(lane < 3, lane, lane - 3), lane * 7 % 32]
    for out, pick in zip(outs, picks, strict=True):
        assert (out == source[:, pick]).all()


def block_sum(with_barrier):
    def warp_sum(value):
        for mask in (16, 8, 4, 2, 1):
            value = value + gpu.shuffle_xor(value, mask)
        return value

    def body(source, out):
        partial = warp_sum(load(own(source), "i32"))
        store(partial, advance(gpu.shared_memory(), gpu.thread_id() // 32, "i32"))
        if with_barrier:
            gpu.barrier()
        partials = load(advance(gpu.shared_memory(), gpu.thread_id() % 32, "i32"), "i32")
        store(warp_sum(partials), own(out))

    return run(body, np.arange(1024, dtype=np.int32), zeros(1024), threads=1024, shared=128)


def test_block_reduction():
    assert (block_sum(with_barrier=True) == 1023 * 512).all()


def test_missing_barrier_gives_a_wrong_sum():
    assert (block_sum(with_barrier=False) != 1023 * 512).any()


def test_order_of_threads_changes_between_launches():
    kernel = emulated(lambda count, out: store(gpu.atomic_add(count, 1), own(out)), ["ptr"] * 2)
    orders = set()
    for _ in range(4):
        out = zeros(128)
        launch(kernel, zeros(1), out, threads=128)
        assert sorted(out) == list(range(128))
        orders.add(tuple(out))
    assert len(orders) == 4


def test_shared_memory_starts_as_garbage_in_every_block():
    def body(out):
        place = advance(gpu.shared_memory(), 3, "f32")
        with when(gpu.thread_id().eq(0)):
            store(load(place, "f32"), advance(out, gpu.block_id(), "f32"))
            store(constant(1, "f32"), place)

    assert np.isnan(run(body, np.zeros(3, np.float32), grid=3, shared=16)).all()


def test_constant_shared_addresses_can_be_carried_by_a_loop():
    def body(out):
        start = advance(advance(gpu.shared_memory(), 4, "i32"), 2, "i64")
        step = lambda _, state: [advance(state[0], 1, "i32")]  # noqa: E731
        [end] = carrying_loop(0, 2, 1, [start], step)
        store(constant(5, "i32"), end)
        store(load(advance(gpu.shared_memory(), 10, "i32"), "i32"), out)

    assert run(body, zeros(1), shared=44)[0] == 5


def test_each_thread_has_its_own_stack():
    def body(out):
        array = stack_array("i32", 64)
        store(gpu.thread_id(), own(array))
        gpu.barrier()
        store(load(own(array), "i32"), own(out))

    assert (run(body, zeros(64), threads=64) == np.arange(64)).all()


def cluster_rotation(before=True, after=True, step=1):
    def synchronize(wanted):
        if wanted:
            gpu.cluster_arrive()
            gpu.cluster_wait()

    def body(out):
        store(gpu.block_id(), own(gpu.shared_memory()))
        synchronize(before)
        peer = gpu.peer_address(gpu.shared_memory(), (gpu.block_id() + 1) % 4 * step)
        store(load(own(peer), "i32"), advance(out, gpu.block_id(), "i32"))
        synchronize(after)

    return run(body, zeros(8), grid=8, threads=64, shared=256, cluster=4)


def test_cluster_reads_its_peers():
    assert list(cluster_rotation()) == [1, 2, 3, 0, 5, 6, 7, 4]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [({"before": False}, "not started"), ({"after": False}, "exited"), ({"step": 2}, "no block")],
)
def test_wrong_use_of_a_peer(mistake, message):
    with pytest.raises(MemoryFaultError, match=message):
        cluster_rotation(**mistake)


def test_cluster_wait_needs_an_arrival():
    with pytest.raises(DeadlockError, match="must alternate"):
        run(lambda _: gpu.cluster_wait(), zeros(1))


def grid_barrier(count, out):
    with when(gpu.thread_id().eq(0)):
        gpu.store_relaxed(gpu.block_id().to("i64"), advance(out, gpu.block_id(), "i64"))
        gpu.atomic_add(count, 1)
        poll_until(count, grid_size())
    gpu.barrier()
    other = gpu.load_coherent(advance(out, 3 - gpu.block_id(), "i64"), "i64", 1, 8)
    store(other, advance(out, gpu.block_id() + 4, "i64"))


def test_cooperative_blocks_can_wait_for_each_other():
    out = run(grid_barrier, zeros(1), np.zeros(8, np.int64), grid=4, threads=64, cooperative=True)
    assert list(out) == [0, 1, 2, 3, 3, 2, 1, 0]


def test_other_blocks_cannot_wait_for_a_later_one():
    with pytest.raises(DeadlockError, match="polls"):
        run(grid_barrier, zeros(1), np.zeros(8, np.int64), grid=4, threads=64)


@pytest.mark.parametrize("cooperative", [False, True])
def test_a_block_can_wait_for_an_earlier_one(cooperative):
    def body(turn):
        with when(gpu.thread_id().eq(0)):
            poll_until(turn, gpu.block_id())
            gpu.store_relaxed(gpu.block_id() + 1, turn)

    assert run(body, zeros(1), grid=9, cooperative=cooperative)[0] == 9


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("size", [4, 8, 16])
def test_copies_land_only_at_the_wait(size, waits):
    def body(source, out):
        place = own(gpu.shared_memory(), "i8", size)
        gpu.prefetch_l2(source)
        gpu.copy_async(place, own(source, "i8", size), size)
        if waits:
            gpu.wait_for_copies()
        store(load(place, "i32", size // 4), own(out, "i8", size))

    source = np.arange(8 * size, dtype=np.int32)
    out = run(body, source, zeros(8 * size), shared=32 * size)
    assert ((out == source) == waits).all()


@pytest.mark.parametrize(
    "synchronize",
    [
        gpu.barrier,
        lambda: gpu.shuffle_xor(gpu.thread_id(), 1),
        lambda: (gpu.cluster_arrive(), gpu.cluster_wait()),
    ],
)
def test_divergence_is_a_deadlock(synchronize):
    def body(_):
        with when(gpu.thread_id() < 40):
            synchronize()

    with pytest.raises(DeadlockError, match="diverge"):
        run(body, zeros(1), threads=64)


@pytest.mark.parametrize("synchronize", [gpu.barrier, lambda: gpu.shuffle_up(gpu.thread_id(), 1)])
def test_meeting_at_different_places_is_a_deadlock(synchronize):
    def body(_):
        with when(gpu.thread_id() < 16):
            synchronize()
        with when(gpu.thread_id() >= 16):
            synchronize()

    with pytest.raises(DeadlockError, match="16 from thread 16"):
        run(body, zeros(1))


def test_failed_assertion_and_the_launch_after_it():
    def body(values):
        with when(load(own(values), "i32") < 0):
            gpu.assertion_failed("index out of bounds")
        store(constant(1, "i32"), own(values))

    kernel, values = emulated(body), zeros(32)
    values[7] = -1
    with pytest.raises(RuntimeError, match="thread 7: index out of bounds"):
        launch(kernel, values)
    values[:] = 0
    launch(kernel, values)
    assert values.all()


@pytest.mark.parametrize(
    ("access", "message"),
    [
        (lambda p: load(advance(p, 1, "i32"), "i32", 4, 16), "misaligned"),
        (lambda p: store(constant(0.5, "f32", 2), advance(p, 1, "i32"), 8), "misaligned"),
        (lambda p: gpu.load_relaxed(advance(p, 1, "i32"), "i64"), "misaligned"),
        (lambda p: gpu.copy_async(gpu.shared_memory(), advance(p, 1, "i64"), 16), "misaligned"),
        (lambda _: load(advance(gpu.shared_memory(), 1, "i8"), "i16"), "misaligned"),
        (lambda _: load(advance(gpu.shared_memory(), 13, "i32"), "i32", 4), "byte 52 overruns"),
        (lambda _: load(advance(gpu.shared_memory(), -1, "i32"), "i32"), "byte -4 overruns"),
        (lambda p: load(advance(p, 7, "i32"), "i32", 2), "outside every buffer"),
        (lambda p: gpu.atomic_add(advance(p, 8, "i32"), 1), "outside every buffer"),
    ],
)
def test_bad_access(access, message):
    def body(pointer):
        if (loaded := access(pointer)) is not None:
            store(loaded, pointer)  # or the load would be dropped

    with pytest.raises(MemoryFaultError, match=message):
        run(body, zeros(8), shared=64)


def mapped(function, values):
    def body(source, out):
        store(function(load(own(source, "f32"), "f32")), own(out, "f32"))

    return run(body, np.resize(np.float32(values), 32), np.zeros(32, np.float32))[: len(values)]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("ex2", [3, -130], [8, 0]),
        ("lg2", [8, 1e-40], [3, -math.inf]),
        ("rcp", [4, -1e-38, 3e38], [0.25, -math.inf, 0]),
        ("rsqrt", [4, 1e-40], [0.5, math.inf]),
        ("sqrt", [9, 1e-40], [3, 0]),
    ],
)
def test_approximations_flush_subnormals(name, values, expected):
    assert list(mapped(lambda x: gpu.approximate(name, x), values)) == expected


def test_libdevice_maps_to_libm():
    assert mapped(lambda x: apply("math.erf", x), [0.5])[0] == np.float32(math.erf(0.5))
    with pytest.raises(EmulatorError, match="__nv_rsqrtf"):
        mapped(lambda x: apply("math.rsqrt", x), [4])


@pytest.mark.parametrize(("dtype", "torch_type"), [("bf16", torch.bfloat16), ("f16", torch.half)])
def test_rounding_to_half_types(dtype, torch_type):
    values = [1.00390625, 1.01171875, 1e-39, 7e4, -3e-7]
    expected = torch.tensor(values).to(torch_type).tolist()
    assert list(mapped(lambda x: x.to(dtype).to("f32"), values)) == expected


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        ({"threads": 48}, "whole warps"),
        ({"threads": 128}, "to 64"),
        ({"grid": 0}, "grid of 0"),
        ({"grid": 3, "cluster": 2}, "clusters of 2"),
        ({"shared": 1 << 18}, "shared memory"),
    ],
)
def test_launch_that_a_gpu_refuses(geometry, message):
    with pytest.raises(EmulatorError, match=message):
        launch(emulated(lambda _: None, threads=64), zeros(1), **geometry)


def test_wrong_number_of_arguments():
    with pytest.raises(EmulatorError, match="expected 8 bytes"):
        launch(emulated(lambda _: None), zeros(1), zeros(1))
