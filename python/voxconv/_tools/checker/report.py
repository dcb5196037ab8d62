"""The checker's verdict."""

import math
import textwrap
from dataclasses import dataclass, field

from voxconv._tools.checker.causes import CAUSES
from voxconv._tools.checker.survey import Survey


@dataclass(frozen=True)
class Report:
    """What `voxconv.check` returns. It is true if the output is right."""

    mismatches: int
    max_error: float  # Absolute. Infinite if only one of an element and its reference is finite.
    causes: tuple[str, ...]
    _details: tuple[str, ...] = field(repr=False)  # One for each cause.
    _whereabouts: tuple[str, ...] = field(repr=False)
    _survey: Survey = field(repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return self.mismatches == 0

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        checked, total = self._survey.checked, math.prod(self._survey.shape)
        elements = f"{checked:,} elements"
        if checked < total:
            elements += f", a sample of the {total:,},"
        end = f"the float64 reference; max error {self.max_error:.3g}"
        if self.ok:
            return f"ok: all {elements} match {end}"
        wrong = f"WRONG: {self.mismatches:,} of {elements} differ from {end}"
        lines = [wrong, f"worst: {self._survey.worst}"]
        for name, detail in zip(self.causes, self._details, strict=True):
            lines.append(f"cause: {name}" + f" ({detail})" * bool(detail))
            cause = CAUSES[name]
            lines += [_paragraph(" " * 7, cause.origin), _paragraph("  fix: ", cause.fix)]
        return "\n".join(lines + [_paragraph("where: ", text) for text in self._whereabouts])


def _paragraph(label: str, text: str) -> str:
    return textwrap.fill(
        text, 96, initial_indent=label, subsequent_indent=" " * len(label), break_on_hyphens=False
    )
