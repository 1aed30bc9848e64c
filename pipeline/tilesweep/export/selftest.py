"""The self-test: a program that validates every shape of an export through its public header alone."""

from tilesweep.export.bundle import ExportBundle
from tilesweep.export.c_text import braces, table
from tilesweep.export.source import rows_macro
from tilesweep.export.templates import template
from tilesweep.stages.build import build
from tilesweep.validation.run import as_built

NOT_RUN = 2  # its exit status where there is no device that can run it


def selftest(bundle: ExportBundle) -> str:
    tables, cases = "", []
    for number, (_, variant) in enumerate(bundle.cases):
        plan, interface = variant.plan, variant.interface
        own, members = interface.test_case(number, plan if bundle.on_host else as_built(plan, build(plan)))
        tables += own
        cases.append(braces(f'"{plan.kernel} {plan.op}",\n     {interface.shape(bundle.name)}', *members))
    kinds = bundle.interface.parameters.values()
    buffers = ", ".join(f"({kind})x.buffers[{place}]" for place, kind in enumerate(kinds))
    text = template(
        bundle,
        *(bundle.interface.test_template, "test_main.c"),
        cases=tables
        + "\n"
        + table("const Case cases[]", cases)
        + f"static const int served_by[] = {braces(*(number for number, _ in bundle.cases))};",
        arguments=f"enum {{ BUFFERS = {len(kinds)} }};\n{rows_macro(bundle)}\n"
        f"#define ARGUMENTS_IN(x) x.shape, {buffers}, x.workspace, x.workspace_bytes",
    )
    about = (
        f"// Validates {bundle.source_name} against a reference in double. `make test` builds and runs it.\n"
        f"// Exit status: 0 every shape is right; 1 one is wrong; {NOT_RUN} it could not run here.\n\n"
    )
    includes = "#include <cuda_runtime.h>\n\n" * (not bundle.on_host) + f'#include "{bundle.name}.h"\n\n'
    return about + includes + text.rstrip() + "\n"
