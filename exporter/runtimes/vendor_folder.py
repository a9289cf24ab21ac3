"""The folder that a vendor's runtime reads an artifact from."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from exporter.artifact.contents import Artifact
from exporter.artifact.folder import locate
from exporter.errors import RuntimeFailure, RuntimeTimeout

Result = TypeVar("Result")


class VendorFolder:
    """The user's own folder, with whatever else is there, until its files change, and then a private copy.

    A vendor's code may read or map the files at any time, so a result counts only if they are unchanged.
    """

    def __init__(self, artifact: Artifact) -> None:
        self._artifact = artifact
        self._location = locate(artifact)

    def use(self, action: Callable[[Path], Result]) -> Result:
        """The action is done again, on the private copy, if the user's files change under it."""
        if not self._location.stamp.is_current and (
            self._is_users or not self._location.stamp.folder.exists()
        ):
            self._go_private()
        try:
            result = action(self._location.stamp.folder)
            if not self._changed:
                return result
        except RuntimeFailure as error:
            if isinstance(error, RuntimeTimeout) or not self._changed:
                raise
        self._go_private()
        return action(self._location.stamp.folder)

    @property
    def _is_users(self) -> bool:
        return self._location.scratch is None

    @property
    def _changed(self) -> bool:
        return self._is_users and not self._location.stamp.is_current

    def _go_private(self) -> None:
        self._location = locate(self._artifact, private=True)
