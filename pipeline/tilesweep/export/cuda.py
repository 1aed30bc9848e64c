"""CUDA's side of an export: each program in a namespace, and the runtime calls that run a plan."""

from collections.abc import Iterable

from tilesweep.errors import InputError
from tilesweep.executors.completion import completed
from tilesweep.export.bundle import ExportBundle, Variant, has_maps
from tilesweep.export.c_text import braces
from tilesweep.export.formula import Formula, cast
from tilesweep.export.includes import inline_headers, macros_in, split_options
from tilesweep.numpy_types import numpy_dtype
from tilesweep.registry.sources import amalgamate
from tilesweep.spec.buffers import Argument, Pointer, Scalar, StructOf, TensorMapOf
from tilesweep.spec.plan import Plan
from tilesweep.spec.schedule import Launch, Program, Schedule
from tilesweep.stages.build import build_cuda

_SHARED_WITHOUT_OPT_IN = 48 * 1024
# A plain copy needs only an element's size, but a reducing store adds in the map's type.
_TYPED_MAPS = ("int32", "int64", "float16", "float32", "float64", "bfloat16")
# The toolkit's headers read these, so they come before them. Any other macro could break them.
_TOOLKIT_MACROS = ("NDEBUG", "_", "CUDA_", "CUB_", "CCCL_")
_PROLOGUE = """\
// The kernels' code serves every config, so each config leaves some of it unused.
#pragma nv_diagnostic push
#pragma nv_diag_suppress 177, 550
"""
# -arch=sm_90a also compiles for plain compute_90. There an entry takes one thread, so no launch starts it.
_ONLY_ON_ITS_ARCH = """\
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != {number}0
#error "this file needs nvcc -arch=sm_{number}a"
#elif defined(__CUDA_ARCH__) && !defined(__CUDA_ARCH_FEAT_SM{number}_ALL)
{stub}#else
{entry}#endif
"""


def arch_flags(arch: str) -> list[str]:
    """For sm_90a, -arch would compile everything twice."""
    virtual = arch.replace("sm", "compute")
    return [f"-gencode=arch={virtual},code={arch}" if arch.endswith("a") else f"-arch={arch}"]


def entry_name(bundle: ExportBundle, program: Program, entry: str) -> str:
    return f"{bundle.scope(program)}::tilesweep_entry{program.entries.index(entry)}"


def kernels(bundle: ExportBundle) -> str:
    # Their order is kept. One that is missing was a stand-in of NVRTC's, or lay in a branch not taken.
    includes: dict[str, None] = {}
    macros: dict[str, None] = {}

    def hoist(header: str) -> str:
        includes[f"#if __has_include(<{header}>)\n#include <{header}>\n#endif\n"] = None
        return f"// <{header}> is included above"

    programs = []
    for program in bundle.programs:
        variant = next(each for each in bundle.variants if each.plan.program == program)
        if variant.declaration:
            code = inline_headers(program, hoist, keep_lines=bool(variant.plan.waivers), linkage="C++")
        else:
            code = _built_in(variant.plan)
        for name, value in reversed(split_options(program)[1].items()):
            if name.startswith(_TOOLKIT_MACROS):
                macros[f"#ifndef {name}\n#define {name} {value}\n#endif\n"] = None
            else:
                code = f"#define {name} {value}\n{code}"
        programs.append(_program(bundle.scope(program), program, code))
    return "\n".join([*macros, *includes, _PROLOGUE, *programs, "#pragma nv_diagnostic pop\n"])


def _built_in(plan: Plan) -> str:
    """From the pieces of its source. An entry with C linkage would meet its twin from another namespace."""
    outlines = {launch.entry: launch.outline for launch in plan.launches if launch.outline}
    arch, entries = plan.program.arch, []
    for name, outline in outlines.items():
        entry = outline.function(f"__global__ void {outline.attributes} {name}")
        if arch.endswith("a"):
            stub = outline._replace(body=("__trap();",)).function(
                f"__global__ void __launch_bounds__(1) {name}"
            )
            entry = _ONLY_ON_ITS_ARCH.format(number=arch[3:-1], stub=stub, entry=entry)
        entries.append(entry)
    main = outlines[plan.main_launch.entry]
    headers = main.prologue + amalgamate(*(header for each in outlines.values() for header in each.headers))
    return "\n".join([headers, "using namespace tilesweep;\n", main.definitions, *entries])


def needs(bundle: ExportBundle) -> tuple[list[str], list[str]]:
    maps = bundle.uses_maps
    return ["cuda_runtime.h", *["cuda.h"] * maps], ["launch_cuda.cuh", *["tensor_map.cuh"] * maps]


def load(bundle: ExportBundle, variant: Variant) -> list[str]:
    kernels = {entry_name(bundle, each.program, each.entry): each.threads for each in variant.plan.launches}
    return [f"RETURN_ON_ERROR(load_kernel((const void*){name}, {count}));" for name, count in kernels.items()]


def clear(address: str, nbytes: int) -> str:
    return _checked(f"cudaMemsetAsync({address}, 0, {nbytes}, call->stream)")


def launch(bundle: ExportBundle, variant: Variant, launch: Launch) -> list[str]:
    program = launch.program
    lines = [f"const void* kernel = (const void*){entry_name(bundle, program, launch.entry)};"]
    # The same for every shape, so that two threads cannot lower it for each other.
    most = max(
        other.shared_bytes
        for each in bundle.variants
        for other in each.plan.launches
        if (other.program, other.entry) == (program, launch.entry)
    )
    static = build_cuda(variant.plan).resources(launch.entry).static_shared_bytes
    # The call also binds the context to this thread, which encoding a map needs.
    if static + most > _SHARED_WITHOUT_OPT_IN or has_maps(launch):
        lines.append(
            _checked(f"cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, {most})")
        )
    names = [f"arg{place}" for place in range(len(launch.args))]
    lines += [_argument(variant, name, each) for name, each in zip(names, launch.args, strict=True)]
    lines.append(f"void* args[] = {braces(*([f'&{name}' for name in names] or ['nullptr']))};")
    sizes = {"grid": launch.grid, "block": launch.block, "cluster": launch.cluster or (0, 0, 0)}
    lines += [f"const dim3 {name}{_listed('unsigned', each)};" for name, each in sizes.items()]
    how = f"args, {launch.shared_bytes}, /*dependent=*/{str(launch.dependent).lower()}"
    return [*lines, f"RETURN_ON_ERROR(launch_kernel(kernel, grid, block, cluster, {how}, call->stream));"]


def as_launched(variant: Variant) -> Schedule:
    plan, binary = variant.plan, build_cuda(variant.plan)
    if binary.without_host_code:
        raise InputError(
            f"{plan.program.filename} builds only with its host code left out, so it cannot be exported; "
            "move the kernel to a file of its own"
        )
    built = completed(variant.traced.schedule, {plan.program: binary})

    def is_pointed_to(argument: Argument) -> bool:
        return isinstance(argument, StructOf) and (
            argument.by_pointer or any(map(is_pointed_to, argument.members))
        )

    for launch in (each for each in built.launches if any(map(is_pointed_to, each.args))):
        raise InputError(
            f"{launch.entry} takes a tensor map or a struct by pointer, which cannot be exported"
        )
    return built


def _program(scope: str, program: Program, code: str) -> str:
    entries = "".join(
        f"constexpr auto& tilesweep_entry{i} = {name};\n" for i, name in enumerate(program.entries)
    )
    undone = "".join(f"#undef {name}\n" for name in macros_in(code))
    return f"namespace {scope} {{\n\n{code}\n{entries}\n}}  // namespace {scope}\n{undone}"


def _argument(variant: Variant, name: str, argument: Argument) -> str:
    if isinstance(argument, Pointer):
        return f"const void* {name} = {variant.address(argument.buffer)};  // {argument.buffer or 'null'}"
    if isinstance(argument, Scalar) and isinstance(argument.value, Formula):
        return f"{argument.dtype}_t {name} = {cast(f'{argument.dtype}_t', argument.value)};"
    if isinstance(argument, Scalar):
        value = numpy_dtype(argument.dtype).type(argument.value)
        if value.dtype.kind in "iu" and abs(argument.value) < 2**63:
            return f"{argument.dtype}_t {name} = {value};"
        bits = int.from_bytes(value.tobytes(), "little")
        return f"uint{8 * value.itemsize}_t {name} = {bits:#x};  // the {argument.dtype} {value}"
    if isinstance(argument, StructOf):
        fields, size, alignment = argument.layout()
        lines = [f"alignas({alignment}) unsigned char {name}[{size}] = {{}};"]
        if any(isinstance(field, TensorMapOf) for field in fields.values()):
            why = "the struct was laid out for another major version of CUDA"
            lines.append(f'static_assert(alignof(CUtensorMap) == {argument.map_alignment}, "{why}");')
        for offset, field in fields.items():
            lines.append(_argument(variant, part := f"{name}_at{offset}", field))
            lines.append(f"memcpy({name} + {offset}, &{part}, sizeof {part});")
        return "\n".join(lines)
    spec = variant.traced.schedule.by_name[argument.buffer]
    dtype, sizes, strides = argument.over(spec.dtype, spec.shape)
    size = numpy_dtype(dtype).itemsize
    element = dtype.upper() if dtype in _TYPED_MAPS else f"UINT{8 * size}"
    swizzle = f"{argument.swizzle}B" if argument.swizzle else "NONE"
    layout = braces(
        *(f"CU_TENSOR_MAP_DATA_TYPE_{element}", len(sizes), _listed("cuuint64_t", sizes[::-1])),
        *(_listed("cuuint32_t", argument.box[::-1]), f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        f"CU_TENSOR_MAP_L2_PROMOTION_L2_{argument.l2_promotion}B",
        _listed("cuuint64_t", strides[-2::-1]),
    )
    encoded = f"RETURN_ON_ERROR(encode_map(&{name}, {variant.address(spec.name)},\n    {layout}));"
    return f"CUtensorMap {name};\n{encoded}"


def _listed(kind: str, numbers: Iterable[int]) -> str:
    return braces(*(cast(kind, each) for each in numbers))


def _checked(call: str) -> str:
    return f"RETURN_ON_ERROR(checked({call}));"
