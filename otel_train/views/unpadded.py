"""Takes away the spaces with which Rich fills its lines, for output that goes to a file or a pipe."""

from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, ConsoleRenderable, RenderHook, RenderResult
from rich.segment import Segment


class Unpadded(RenderHook):
    """Has a console print everything as plain lines with no spaces at their ends."""

    def process_renderables(self, renderables: list[ConsoleRenderable]) -> list[ConsoleRenderable]:
        return [_Lines(renderable) for renderable in renderables]


@dataclass
class _Lines:
    inner: ConsoleRenderable

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        text = "".join(segment.text for segment in console.render(self.inner, options))
        yield Segment("\n".join(line.rstrip(" ") for line in text.split("\n")))
