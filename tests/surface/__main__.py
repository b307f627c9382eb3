"""Rewrite the flag reference, and add what is newly exported to the promises. None is removed."""

from tests.surface.commands import reference
from tests.surface.promises import promises
from tests.surface.test_surface import FLAGS, PROMISED

FLAGS.write_text(reference())
lines = promises() | set(PROMISED.read_text().splitlines())
PROMISED.write_text("".join(f"{line}\n" for line in sorted(lines)))
