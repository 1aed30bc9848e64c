"""Random divergent programs give what each thread would compute alone."""

import random

import numpy as np
import pytest

from support.emulation import arrays, kernel_of


def statements(rng, depth):
    """Matching lines of CUDA and of Python, on the variables a to d."""
    cuda, python = [], []
    for _ in range(rng.randint(2, 3)):
        x, y, z = (rng.choice("abcd") for _ in range(3))
        kind = rng.choice(["if", "loop", "set"]) if depth else rng.choice(["set", "set", "set", "leave"])
        if kind == "set":
            line = f"{x} = ({y} * {rng.randrange(3, 99)} + {z} + load({x})) % 1021"
            cuda, python = [*cuda, f"{line};"], [*python, line]
        elif kind == "leave":
            cuda.append(f"if ({x} % 23 == 0) return {y};")
            python.append(f"if {x} % 23 == 0: return {y}")
        else:
            heads = (f"if ({x} % 3 == 0)", f"if {x} % 3 == 0:")
            if kind == "loop":
                heads = (f"for (int i = {x} % 4; i > 0; --i)", f"for _ in range({x} % 4):")
            for cuda_head, python_head in [heads, ("else", "else:")][: 1 + (kind == "if")]:
                inner_cuda, inner_python = statements(rng, depth - 1)
                cuda += [f"{cuda_head} {{", *inner_cuda, "}"]
                python += [python_head, *(f"  {line}" for line in inner_python)]
    return cuda, python


@pytest.mark.parametrize("seed", range(8))
def test_random_program(seed):
    cuda, python = statements(random.Random(seed), depth=3)
    function = f"""#define load(i) ((volatile int*)in)[i]
        __device__ {"__noinline__" * (seed % 2)} int f(int* in, int a, int b, int c, int d) {{
          {" ".join(cuda)} return a + b + c + d; }}"""
    names = {"load": lambda index: index}
    exec("\n  ".join(["def f(a, b, c, d):", *python, "return a + b + c + d"]), names)
    values, out = arrays()
    kernel_of("out[B * 70 + T] = f(in, T, B, in[7], T / 8);", before=function)(3, 70, (values, out))
    expected = [names["f"](thread, block, 7, thread // 8) for block in range(3) for thread in range(70)]
    np.testing.assert_array_equal(out[:210], expected)
