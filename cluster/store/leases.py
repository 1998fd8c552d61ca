"""Who is at work on a thread, a conversation or a response, and until when."""

import secrets
from typing import Any

import sqlalchemy as sa

from latentserve.cluster.store.tables import checkpoints, leases

NOW = sa.cast(sa.extract("epoch", sa.func.now()), sa.BigInteger)
# The owners of leases that were given up: by a replica that was told to stop, and by one that could not go on.
HANDED_OVER = "handed over"
DROPPED = "dropped"
row = leases.c
OVERDUE = (row.deadline < NOW).label("overdue")


class Leases:
    def __init__(self, connection: sa.Connection) -> None:
        self.execute = connection.execute

    def on(self, scope: str, lock: bool = False) -> Any:
        """Returns the scope's lease, with whether it is `overdue`, or None. `lock` keeps its owner from appending."""
        query = sa.select(leases, OVERDUE).where(row.scope == scope)
        return self.execute(query.with_for_update() if lock else query).first()

    def of(self, name: str) -> Any:
        """Returns a lease as `on` does, but by the ID of the run or the response."""
        return self.execute(sa.select(leases, OVERDUE).where(row.id == name)).first()

    def grant(self, scope: str, kind: str, name: str, owner: str, seconds: int) -> None:
        """Grants a lease on the scope, replacing any that it had."""
        self.release(scope)
        values = {"scope": scope, "kind": kind, "id": name, "owner": owner, "cancelled": False}
        self.execute(leases.insert().values(**values, deadline=NOW + seconds))

    def take_over(self, scope: str, owner: str, seconds: int, takeovers: int) -> None:
        changes = {"owner": owner, "deadline": NOW + seconds, "takeovers": takeovers}
        self.execute(leases.update().where(row.scope == scope).values(changes))

    def forget_takeovers(self, scope: str) -> None:
        """Resets the takeover count of long work that has made progress, and so did not crash its earlier replicas."""
        self.execute(leases.update().where(row.scope == scope, row.takeovers > 0).values(takeovers=0))

    def vacate(self, owner: str, graceful: bool) -> None:
        """Gives up the owner's lease. The owner's name is replaced, so that a renewal in flight does nothing."""
        changes = {"owner": HANDED_OVER if graceful else DROPPED, "deadline": 0}
        self.execute(leases.update().where(row.owner == owner).values(changes))

    def lock_held(self, owners: list[str]) -> set[str]:
        """Locks these owners' leases and returns the owners that have one. One lock order prevents deadlocks."""
        query = sa.select(row.owner).where(row.owner.in_(owners)).order_by(row.scope).with_for_update()
        return set(self.execute(query).scalars())

    def renew(self, owners: list[str], seconds: int) -> None:
        holders = self.lock_held(owners)
        self.execute(leases.update().where(row.owner.in_(holders)).values(deadline=NOW + seconds))

    def cancel(self, name: str) -> None:
        self.execute(leases.update().where(row.id == name).values(cancelled=True))

    def release(self, scope: str) -> None:
        """Deletes the scope's lease and its checkpoints."""
        if name := self.execute(sa.select(row.id).where(row.scope == scope).with_for_update()).scalar():
            self.execute(checkpoints.delete().where(checkpoints.c.id == name))
        self.execute(leases.delete().where(row.scope == scope))

    def touch(self) -> None:
        """Makes a write that leaves nothing behind."""
        scope = secrets.token_hex(12)
        self.grant(scope, "", "", "", 0)
        self.release(scope)

    def wanted(self, owners: list[str]) -> set[str]:
        """Returns the owners whose leases still exist and are not cancelled."""
        return set(self.execute(sa.select(row.owner).where(row.owner.in_(owners), ~row.cancelled)).scalars())

    def overdue(self) -> list[Any]:
        return list(self.execute(sa.select(leases).where(row.deadline < NOW)))
