"""The counter, on programs small enough to count by hand. An f32[10] is 40 bytes."""

import pytest

from jaxwir.evaluation.counts import count

CALLEES = """
%sliced (a: f32[8,10], i: s32[]) -> f32[1,10] {
  %a = f32[8,10]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %same = f32[8,10]{1,0} bitcast(%a)
  ROOT %row = f32[1,10]{1,0} dynamic-slice(%same, %i, %i), dynamic_slice_sizes={1,10}
}

%narrowed (a: f32[8,10]) -> bf16[1,10] {
  %a = f32[8,10]{1,0} parameter(0)
  %half = bf16[8,10]{1,0} convert(%a)
  ROOT %row = bf16[1,10]{1,0} slice(%half), slice={[0:1], [0:10]}
}

%nested (i: s32[], a: f32[8,10]) -> f32[1,10] {
  %a = f32[8,10]{1,0} parameter(1)
  %i = s32[] parameter(0)
  ROOT %row = f32[1,10]{1,0} fusion(%a, %i), kind=kLoop, calls=%sliced
}

%updated (a: f32[8,10], i: s32[], v: f32[10]) -> f32[8,10] {
  %a = f32[8,10]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %v = f32[10]{0} parameter(2)
  %row = f32[1,10]{1,0} bitcast(%v)
  ROOT %new = f32[8,10]{1,0} dynamic-update-slice(%a, %row, %i, /*index=3*/%i)
}

%fresh (i: s32[], v: f32[1,10]) -> f32[8,10] {
  %i = s32[] parameter(0)
  %v = f32[1,10]{1,0} parameter(1)
  %zero = f32[] constant(0)
  %zeros = f32[8,10]{1,0} broadcast(%zero), dimensions={}
  ROOT %new = f32[8,10]{1,0} dynamic-update-slice(%zeros, %v, %i, %i)
}

%once (v: f32[10]) -> f32[10] {
  %v = f32[10]{0} parameter(0)
  ROOT %minus = f32[10]{0} negate(%v)
}

%twice (v: f32[10]) -> f32[10] {
  %v = f32[10]{0} parameter(0)
  %minus = f32[10]{0} negate(%v)
  ROOT %plus = f32[10]{0} negate(%minus)
}

%loops (v: f32[10]) -> f32[10] {
  %v = f32[10]{0} parameter(0)
  %open = f32[10]{0} while(%v), condition=%test, body=%once
  ROOT %tiles = f32[10]{0} while(%open), condition=%test, body=%once, metadata={op_name="f/at_most_16_trips/while"}
}
"""


def program(*lines):
    arguments = "%x = f32[10]{0} parameter(0)", "%table = f32[8,10]{1,0} parameter(1)", "%k = s32[] parameter(2)"
    body = "".join(f"  {line}\n" for line in (*arguments, *lines))
    return f"HloModule m\n{CALLEES}\nENTRY %main (x: f32[10]) -> f32[10] {{\n{body}}}\n"


UPDATE = "(%table, %k, %x), kind=kLoop, calls=%updated"
CASES = {
    "types": (["%y = bf16[10]{0} convert(%x)", "%z = (pred[10]{0}, c64[2]{0}) custom-call(%y)"], 2, 60 + 46),
    "slice": (["%y = f32[1,10]{1,0} fusion(%table, %k), kind=kLoop, calls=%sliced"], 1, 40 + 4 + 40),
    "slice of a cast": (["%y = bf16[1,10]{1,0} fusion(%table), kind=kLoop, calls=%narrowed"], 1, 40 + 20),
    "nested slice": (["%y = f32[1,10]{1,0} fusion(%k, %table), kind=kCustom, calls=%nested"], 1, 4 + 40 + 40),
    "update in place": ([f"%y = f32[8,10]{{1,0}} fusion{UPDATE}"], 1, 4 + 40 + 40),
    "update of new zeros": (["%y = f32[8,10]{1,0} fusion(%k, %x), kind=kLoop, calls=%fresh"], 1, 4 + 40 + 320),
    "scatter": (["%y = f32[8,10]{1,0} scatter(%table, %k, %x), to_apply=%add"], 1, 40 + 4 + 40 + 40),
    "workspace": (['%y = (f32[10]{0}, s8[4096]{0}) custom-call(%x), custom_call_target="__cublas$gemm"'], 1, 80),
    "async fusion": (
        [
            f"%s = ((f32[8,10]{{1,0}}, s32[], f32[10]{{0}}), f32[8,10]{{1,0}}, u32[]) fusion-start{UPDATE}",
            "%y = f32[8,10]{1,0} fusion-done(%s)",
            "%z = f32[8,10]{1,0} negate(%y)",
        ],
        2,
        84 + 640,
    ),
    "async copy": (["%s = (f32[10]{0}, f32[10]{0}, u32[]) copy-start(%x)", "%y = f32[10]{0} copy-done(%s)"], 1, 80),
    "async call": (
        ["%s = ((f32[10]{0}), f32[10]{0}) async-start(%x), calls=%twice", "%y = f32[10]{0} async-done(%s)"],
        2,
        160,
    ),
    "command buffer": (["%y = f32[10]{0} call(%x), to_apply=%twice"], 2, 160),
    "switch": (["%y = f32[10]{0} conditional(%k, %x, %x), branch_computations={%once, %twice}"], 2, 160),
    "if": (["%y = f32[10]{0} conditional(%k, %x, %x), true_computation=%once, false_computation=%twice"], 2, 160),
    "known loop": (['%y = f32[10]{0} while(%x), body=%twice, backend_config={"known_trip_count":{"n":"3"}}'], 6, 480),
    "open loops": (["%y = f32[10]{0} while(%x), condition=%test, body=%loops"], 5 * 17, 5 * 17 * 80),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kernel_counts_by_what_it_moves(case):
    lines, *expected = CASES[case]
    assert list(count(program(*lines), trips=5)) == expected
