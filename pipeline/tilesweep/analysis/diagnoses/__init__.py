"""What holds any kernel back, by source line, from its counters and resources. See docs/advice.md."""

import functools
from collections.abc import Collection

from tilesweep.analysis.diagnoses import launches, lines
from tilesweep.analysis.diagnoses.subject import LaunchSubject
from tilesweep.analysis.model import predict
from tilesweep.analysis.profile import Profile
from tilesweep.compiler.binary import Binaries, CudaBinary
from tilesweep.emulator.ptx.parser import parse
from tilesweep.spec.advice import Advice

_MOST = 6
_RULES = (
    *(lines.uncoalesced_access, lines.bank_conflicts, lines.local_memory, lines.divergence),
    *(launches.spills, launches.partial_warps, launches.low_occupancy, launches.idle_sms),
)


def diagnose(profile: Profile, binaries: Binaries, settings: Collection[str] = ()) -> list[Advice]:
    """The costliest first. `settings` are those that the kernel reads: a decision speaks for some of them."""
    prediction, module = predict(profile), functools.cache(parse)
    found: dict[tuple[object, ...], Advice] = {}
    subjects = (
        LaunchSubject(profile, prediction, index, binary, module, settings)
        for index, each in enumerate(profile.launches)
        if isinstance(binary := binaries[each.launch.program], CudaBinary)
    )
    everything = [
        each for subject in subjects for rule in _RULES for each in rule(subject) if subject.is_notable(each)
    ]
    for each in sorted(everything, key=lambda each: -(each.at_stake or 0)):
        found.setdefault((each.name, each.file, each.line), each)
    return list(found.values())[:_MOST]
