"""Small kernels whose answers follow from the PTX manual."""

import numpy as np
import pytest

from emulator.ptx import run
from helpers import counted
from voxconv._arrays.tensor import NUMPY_DTYPES

pytestmark = pytest.mark.needs("emulator")

LANES = np.arange(32)
STORE = "st.global.b32 [%out_row], %r0;"
AS_WORD = "selp.u32 %r0, 1, 0, %p0;"
ONE, TWO, NAN = "0f3F800000", "0f40000000", "0f7FC00000"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("add.s32 %r0, 2147483647, 1;", 0x80000000),
        ("sub.u32 %r0, 0, 1;", 0xFFFFFFFF),
        ("mul.lo.s32 %r0, -3, 0x40000001;", 0x3FFFFFFD),
        ("mul.hi.s32 %r0, -2, 0x40000000;", 0xFFFFFFFF),
        ("mul.hi.u32 %r0, -2, 0x40000000;", 0x3FFFFFFF),
        ("mul.wide.s32 %d0, -2, 3; mov.b64 {%r1, %r0}, %d0;", 0xFFFFFFFF),
        ("mul.wide.u32 %d0, -2, 3; mov.b64 {%r1, %r0}, %d0;", 2),
        ("mov.b16 %h0, -1; mul.wide.u16 %r0, %h0, %h0;", 0xFFFE0001),
        ("mul.hi.u64 %d0, -1, 6; cvt.u32.u64 %r0, %d0;", 5),
        ("mad.lo.s32 %r0, 6, -7, 50;", 8),
        ("div.s32 %r0, -7, 2;", -3),
        ("rem.s32 %r0, -7, 2;", -1),
        ("div.u32 %r0, -7, 2;", 0x7FFFFFFC),
        ("min.s32 %r0, -1, 1;", -1),
        ("min.u32 %r0, -1, 1;", 1),
        ("abs.s32 %r0, -5;", 5),
        ("shl.b32 %r0, 1, 32;", 0),
        ("shr.s32 %r0, -8, 40;", -1),
        ("shr.u32 %r0, -8, 29;", 7),
        ("bfi.b32 %r0, 0xABC, 0x11111111, 4, 8;", 0x11111BC1),
        ("bfe.u32 %r0, 0x12F4, 4, 4;", 15),
        ("bfe.s32 %r0, 0x12F4, 4, 4;", -1),
        ("prmt.b32 %r0, 0x03020100, 0x87060504, 0xF416;", 0xFF040106),
        ("mov.b32 %r1, -2; cvt.s64.s32 %d0, %r1; mov.b64 {%r1, %r0}, %d0;", -1),
        ("mov.b32 %r1, -2; cvt.u64.u32 %d0, %r1; mov.b64 {%r1, %r0}, %d0;", 0),
        ("mov.b32 %r1, 0x18001; cvt.u16.u32 %h0, %r1; cvt.s32.s16 %r0, %h0;", 0xFFFF8001),
        ("mov.b16 %h0, 1; mov.b16 %h1, 2; mov.b32 %r0, {%h0, %h1};", 0x20001),
        (f"setp.lt.s32 %p0, -1, 0; {AS_WORD}", 1),
        (f"setp.lt.u32 %p0, -1, 0; {AS_WORD}", 0),
        (f"setp.ge.s64 %p1, 3, 3; not.pred %p0, %p1; {AS_WORD}", 0),
        (f"setp.ne.f32 %p0, {NAN}, {ONE}; {AS_WORD}", 0),
        (f"setp.neu.f32 %p0, {NAN}, {ONE}; {AS_WORD}", 1),
        (f"setp.geu.f32 %p0, {ONE}, {TWO}; {AS_WORD}", 0),
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002;", 0x28800000),
        ("fma.rm.f32 %r0, 0fBF800001, 0f3F800001, 0f00000000;", 0xBF800003),
        ("fma.rn.f32 %r0, 0fBF800001, 0f3F800001, 0f00000000;", 0xBF800002),
        (f"div.rn.f32 %r0, {ONE}, 0f40400000;", 0x3EAAAAAB),
        (f"copysign.f32 %r0, 0fBF800000, {TWO};", 0xC0000000),
        (f"max.f32 %r0, {NAN}, {ONE};", 0x3F800000),
        ("ex2.approx.ftz.f32 %r0, 0fC3020000;", 0),
        ("sqrt.rn.f32 %r0, 0f40000000;", 0x3FB504F3),
        ("ex2.approx.f32 %r0, 0fC3020000;", 0x00080000),
        (f"cvt.sat.f32.f32 %r0, {TWO};", 0x3F800000),
        (f"cvt.rn.f16x2.f32 %r0, {ONE}, {TWO};", 0x3C004000),
        ("cvt.rn.f16x2.f32 %r0, 0f477FF000, 0f477FEFFF;", 0x7C007BFF),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000;", 0x3F803F82),
        ("mov.b16 %h0, 1; cvt.f32.f16 %r0, %h0;", 0x33800000),
        ("mov.b32 %r0, 1; { .reg .b32 %r0; mov.b32 %r0, 2; }", 1),
    ],
)
def test_one_instruction(code, expected):
    assert (run(code + STORE) == expected % 2**32).all()


def test_loads_extend_by_their_type_and_generic_addresses_reach_shared_memory():
    body = """
      mov.b32 %r1, 0x8180; st.shared.b32 [%shared], %r1;
      cvt.u64.u32 %d0, %shared; cvta.shared.u64 %d0, %d0;
      ld.s8 %r0, [%d0]; ld.u8 %r1, [%d0+1];
      st.v2.b32 [%out_row], {%r0, %r1};"""
    assert run(body, words=2, threads=1).tolist() == [[0xFFFFFF80, 0x81]]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("idx.b32 %r0, %thread, 5, 31", np.full(32, 5)),
        ("idx.b32 %r0, %thread, 5, 0x1C1F", LANES // 4 * 4 + 1),
        ("bfly.b32 %r0, %thread, 9, 31", LANES ^ 9),
        ("down.b32 %r0, %thread, 3, 31", np.where(LANES < 29, LANES + 3, LANES)),
        ("up.b32 %r0, %thread, 3, 0x1800", np.where(LANES % 8 >= 3, LANES - 3, LANES)),
    ],
)
def test_shuffles(instruction, expected):
    np.testing.assert_array_equal(run(f"shfl.sync.{instruction}, -1; {STORE}")[:, 0], expected)


def test_lanes_that_loop_unevenly_meet_again_even_from_a_later_address():
    body = f"""
      mov.b32 %r1, 0; mov.b32 %r2, %thread;
      and.b32 %r3, %thread, 1; setp.eq.u32 %p1, %r3, 1;
      @%p1 bra LOOP;
    JOIN:
      shfl.sync.bfly.b32 %r0, %r1, 1, 31, -1; {STORE} ret;
    LOOP:
      add.u32 %r1, %r1, %r2; sub.u32 %r2, %r2, 1; setp.eq.u32 %p0, %r2, 0;
      @!%p0 bra LOOP;
      bra JOIN;"""
    sums = np.where(LANES % 2, LANES * (LANES + 1) // 2, 0)
    np.testing.assert_array_equal(run(body)[:, 0], sums[LANES ^ 1])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_barrier_lets_warps_trade_values(reverse):
    body = f"""
      mad.lo.u32 %r1, %thread, 4, %shared; st.shared.b32 [%r1], %thread;
      bar.sync 0;
      sub.u32 %r1, 79, %thread; mad.lo.u32 %r1, %r1, 4, %shared;
      ld.shared.b32 %r0, [%r1]; {STORE}"""
    assert run(body, threads=80, reverse=reverse)[:, 0].tolist() == list(range(79, -1, -1))


@pytest.mark.parametrize(
    ("vote", "limit", "result"), [("and", 64, 1), ("and", 63, 0), ("or", 1, 1)]
)
def test_a_barrier_counts_votes(vote, limit, result):
    body = f"setp.lt.u32 %p1, %thread, {limit}; bar.red.{vote}.pred %p0, 0, %p1; {AS_WORD} {STORE}"
    assert (run(body, threads=64) == result).all()


def test_reversing_the_order_changes_which_block_writes_last():
    body = "mov.u32 %r0, %ctaid.y;" + STORE
    assert [run(body, grid=(2, 3, 1), reverse=reverse)[0, 0] for reverse in (False, True)] == [2, 0]


def test_cp_async_fills_with_zeros_what_it_does_not_read():
    body = """
      mad.lo.u32 %r4, %thread, 16, %shared; rem.u32 %r5, %thread, 5; mul.lo.u32 %r5, %r5, 4;
      cp.async.cg.shared.global [%r4], [%in_row], 16, %r5;
      cp.async.wait_all;
      ld.shared.v4.b32 {%r0, %r1, %r2, %r3}, [%r4];
      st.global.v4.b32 [%out_row], {%r0, %r1, %r2, %r3};"""
    values = np.arange(1, 129, dtype=np.uint32).reshape(32, 4)
    expected = np.where(np.arange(4) < LANES[:, None] % 5, values, 0)
    np.testing.assert_array_equal(run(body, values, words=4), expected)


def test_fresh_shared_memory_is_nan():
    assert np.isnan(run("ld.shared.b32 %r0, [dynamic];" + STORE, shared=16).view("f4")).all()


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_gives_each_lane_two_neighbours_of_each_matrix(transposed):
    # Each lane names the row that another lane stored, so that the addresses matter.
    body = f"""
      ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%in_row];
      mad.lo.u32 %r4, %thread, 16, %shared; st.shared.v4.b32 [%r4], {{%r0, %r1, %r2, %r3}};
      bar.warp.sync -1;
      xor.b32 %r4, %thread, 13; mad.lo.u32 %r4, %r4, 16, %shared;
      ldmatrix.sync.aligned.m8n8.x4{".trans" * transposed}.shared.b16 {{%r0, %r1, %r2, %r3}}, [%r4];
      st.global.v4.b32 [%out_row], {{%r0, %r1, %r2, %r3}};"""
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    matrices = rows[LANES ^ 13].reshape(4, 8, 8)
    result = run(body, rows, words=4).view(np.uint16).reshape(32, 4, 2)
    for lane, matrix, half in np.ndindex(result.shape):
        row, column = lane >> 2, (lane % 4) * 2 + half
        index = (column, row) if transposed else (row, column)
        assert result[lane, matrix, half] == matrices[matrix][index]


def manual_layout(ptx_type):
    """The (row, column) of element i of A, B and C in a lane, by the manual's own formulas."""
    group, place = LANES[:, None] >> 2, LANES[:, None] % 4
    i = np.arange(4)
    c = group + 8 * (i >= 2), place * 2 + (i & 1)
    if ptx_type == "tf32":
        a = group + 8 * np.isin(i, (1, 3)), place + 4 * (i >= 2)
        return a, (place + 4 * i[:2], group), c
    b = place * 2 + (i & 1) + 8 * (i >= 2), group
    i = np.arange(8)
    return (group + 8 * np.isin(i, (2, 3, 6, 7)), place * 2 + (i & 1) + 8 * (i >= 4)), b, c


@pytest.mark.parametrize(
    ("ptx_type", "dtype", "depth"),
    [("f16", "float16", 16), ("bf16", "bfloat16", 16), ("tf32", "float32", 8)],
)
def test_mma_follows_the_manuals_fragment_layouts(ptx_type, dtype, depth):
    generator = np.random.default_rng(0)
    a, b, c = (generator.integers(-99, 99, shape) for shape in [(16, depth), (depth, 8), (16, 8)])
    in_a, in_b, in_c = manual_layout(ptx_type)
    element = NUMPY_DTYPES[dtype]
    fragments = a[in_a].astype(element), c[in_c].astype("f4"), b[in_b].astype(element)
    words = np.hstack(
        [np.ascontiguousarray(part).view(np.uint32) for part in (*fragments, fragments[2])]
    )
    if ptx_type == "tf32":
        words[:, :4] |= 0x1FFF  # Bits that the instruction must ignore.
    body = f"""
      ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%in_row];
      ld.global.v4.b32 {{%r4, %r5, %r6, %r7}}, [%in_row+16];
      ld.global.v2.b32 {{%r8, %r9}}, [%in_row+32];
      mma.sync.aligned.m16n8k{depth}.row.col.f32.{ptx_type}.{ptx_type}.f32
        {{%r4, %r5, %r6, %r7}}, {{%r0, %r1, %r2, %r3}}, {{%r8, %r9}}, {{%r4, %r5, %r6, %r7}};
      st.global.v4.b32 [%out_row], {{%r4, %r5, %r6, %r7}};"""
    np.testing.assert_array_equal(run(body, words, words=4).view("f4"), (a @ b + c)[in_c])


@pytest.mark.parametrize(
    ("load", "stride", "conflicts"),
    [
        ("ld.shared.b32 %r0", 4, 0),
        ("ld.shared.b32 %r0", 0, 0),
        ("ld.shared.b16 %h0", 2, 0),
        ("ld.shared.b32 %r0", 8, 1),
        ("ld.shared.b32 %r0", 128, 31),
        ("ld.shared.v4.b32 {%r0, %r1, %r2, %r3}", 16, 0),
        ("ld.shared.v4.b32 {%r0, %r1, %r2, %r3}", 32, 4),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r0, %r1}", 16, 0),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r0, %r1}", 128, 14),
    ],
)
def test_bank_conflicts_are_counted(load, stride, conflicts):
    body = f"mad.lo.u32 %r4, %thread, {stride}, %shared; {load}, [%r4];"
    assert counted(lambda: run(body))["bank_conflicts"] == conflicts


def test_instructions_are_counted_by_warp_and_bytes_by_lane():
    body = "ld.global.v2.b32 {%r0, %r1}, [%in_row];" + STORE
    counts = counted(lambda: run(body, threads=40, grid=(3, 1, 1)))
    prologue_and_return = 7
    assert counts["instructions"] == 3 * 2 * (prologue_and_return + 2)
    assert (counts["global_bytes_read"], counts["global_bytes_written"]) == (3 * 40 * 8, 3 * 40 * 4)
