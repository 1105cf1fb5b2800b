"""Named collections of attacks, defenses and model formats, to which another package can add."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib.metadata import entry_points
from typing import Protocol, TypeVar

from extractlab.errors import InputError


class Named(Protocol):
    @property
    def name(self) -> str: ...


Member = TypeVar("Member", bound=Named)


class Registry(Mapping[str, Member]):
    """Members by name: the built-in ones in their order, and then those of the entry point `group`.

    Entry points reach every process that has the other package installed, Ray's workers included.
    """

    def __init__(self, kind: str, group: str, *built_in: Member) -> None:
        self._kind, self._group, self._built_in = kind, group, built_in

    def register(self, member: Member) -> Member:
        """Add `member` for this process alone."""
        self._add(self._members, member)
        return member

    def named(self, name: str) -> Member:
        """The member that a user asked for, or an error that lists those there are."""
        if name not in self:
            raise InputError(f"There is no {self._kind} {name!r}. Choose from {', '.join(self)}.")
        return self[name]

    def __getitem__(self, name: str) -> Member:
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    @cached_property
    def _members(self) -> dict[str, Member]:
        members: dict[str, Member] = {}
        points = sorted(entry_points(group=self._group), key=lambda point: point.name)
        for member in (*self._built_in, *(point.load() for point in points)):
            self._add(members, member)
        return members

    def _add(self, members: dict[str, Member], member: Member) -> None:
        if members.setdefault(member.name, member) is not member:
            raise InputError(f"More than one {self._kind} is named {member.name!r}. Rename the added one.")
